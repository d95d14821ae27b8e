"""Runs one function on all devices and hosts, for training and for scoring alike."""
