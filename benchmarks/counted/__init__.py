"""Figures that are counted or compiled for absent accelerators, and not timed."""
