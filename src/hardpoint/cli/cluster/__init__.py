"""What the commands read of a cluster: its objects, its agents, and who holds what."""
