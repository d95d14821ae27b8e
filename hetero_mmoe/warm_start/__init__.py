"""A run that starts from a trained model, on newer data."""
