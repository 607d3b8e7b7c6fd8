"""Wires the providers, the snapshot and both APIs into one process."""
