"""Runs a ranker over the rows of a log, and measures its scores."""
