"""Serves the snapshot through the kubelet's device plugin API."""
