"""Tests for leaks, on plain arrays. The ranker and campaigns share them."""
