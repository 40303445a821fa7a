"""Times and memory of single parts of jaxrlhf."""
