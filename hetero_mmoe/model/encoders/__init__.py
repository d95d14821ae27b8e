"""Encoders: from a candidate and a user's events to vectors of intent."""
