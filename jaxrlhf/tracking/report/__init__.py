"""The HTML report: one file with no script, which loads nothing. It needs no JAX."""

from jaxrlhf.tracking.report.page import render_report

__all__ = ["render_report"]
