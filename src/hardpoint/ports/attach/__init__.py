"""Puts the devices of `attached` resources into pods' sandboxes, and takes them back.

It follows the snapshot's allocations and claims, and tells the core what is attached. It never speaks to the
DRA driver, which follows the same snapshot.
"""
