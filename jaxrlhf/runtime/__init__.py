"""Devices, hosts, compiled programs, checkpoints and signals."""
