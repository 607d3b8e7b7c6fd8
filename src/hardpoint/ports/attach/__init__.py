"""Puts devices of `attached` resources into pods, and takes them back. It knows no vendor."""
