"""All that changes a network link: moving it into a pod, setting it up there, and returning it."""
