"""Engines that sample replies."""
