"""From a store to point-in-time batches."""
