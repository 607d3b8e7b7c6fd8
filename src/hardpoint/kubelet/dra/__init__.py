"""The DRA driver: the inventory as ResourceSlices, and claims prepared through CDI."""
