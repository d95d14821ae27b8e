"""From a store and a config to a trained workdir."""
