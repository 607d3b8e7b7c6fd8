"""What follows the snapshot outside the kubelet: the Node, Events, recovery and stored state."""
