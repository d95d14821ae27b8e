"""The marketing pipeline: from a YAML file to a selection, a model, a ranked list and a report."""
