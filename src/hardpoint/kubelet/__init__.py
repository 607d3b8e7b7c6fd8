"""What the agent serves to the kubelet: the device plugin API, DRA, and the files that their grants name."""
