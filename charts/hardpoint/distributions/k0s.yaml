# k0s. Written from its documentation, and not run there: see docs/install.md#distributions.
host:
  kubeletRoot: /var/lib/k0s/kubelet
  criSocket: /run/k0s/containerd.sock
