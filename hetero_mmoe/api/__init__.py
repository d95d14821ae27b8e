"""The Python interface: `fit`, `load` and the `Model` that they return. It calls what the commands call."""
