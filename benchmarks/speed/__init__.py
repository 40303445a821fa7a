"""The speed benchmark: jaxrlhf beside TRL and Tunix on the same work. See `python -m benchmarks.speed --help`."""
