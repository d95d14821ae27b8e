"""Metrics by slice, figures, and the HTML report."""
