"""Scores with a trained model."""
