"""From the tables of a description to a store."""
