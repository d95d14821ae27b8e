"""Scores with a trained model: a log, a request or an export. `hetero_mmoe.serving` has the public names."""
