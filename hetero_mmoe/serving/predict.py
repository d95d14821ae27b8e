"""Scores a table of candidates. docs/training.md shows how."""

from hetero_mmoe.inference.predict import predict

__all__ = ["predict"]
