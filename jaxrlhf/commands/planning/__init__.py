"""Tells whether a run fits a machine and how much work a step is, without the machine, the weights or the data."""
