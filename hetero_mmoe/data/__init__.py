"""From a description of the user's tables to point-in-time batches. Nothing here imports jax."""
