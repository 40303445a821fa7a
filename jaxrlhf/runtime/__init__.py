"""Devices, hosts, compiled programs and signals."""
