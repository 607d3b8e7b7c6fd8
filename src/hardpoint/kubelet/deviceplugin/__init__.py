"""Serves the inventory through the kubelet's device plugin API."""
