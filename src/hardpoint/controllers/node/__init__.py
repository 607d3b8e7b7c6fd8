"""What the agent keeps true on its Node object, and the Events that it raises."""
