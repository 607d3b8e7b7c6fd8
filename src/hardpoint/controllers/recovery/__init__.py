"""Mends pods whose devices have failed or returned, where the config asks for that."""
