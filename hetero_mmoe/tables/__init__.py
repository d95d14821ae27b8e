"""Any table that a user has, as Arrow batches, and the casts from its cells to declared kinds."""
