"""Speed and memory beside TRL, on the same work. `pairs` is the benchmark."""
