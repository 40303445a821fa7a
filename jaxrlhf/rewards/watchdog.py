from jaxrlhf.runtime import runner as watchdog  # noqa: F401
