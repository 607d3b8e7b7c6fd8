"""Stops containers that have the wrong hardware, and mends pods where the config asks for that."""
