"""The DRA driver: the snapshot as ResourceSlices, and claims prepared through CDI."""
