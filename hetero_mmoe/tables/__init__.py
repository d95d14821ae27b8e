"""A user's file, folder or DataFrame as typed columns. No other package knows how cells are written."""
