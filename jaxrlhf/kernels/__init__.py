"""The work that needs a kernel on accelerators. Each job has a plain reference, and a kernel for each platform."""
