# k3s. Written from its documentation, and not run there: see docs/install.md#distributions.
host:
  criSocket: /run/k3s/containerd/containerd.sock
  cniBinDir: /var/lib/rancher/k3s/data/current/bin
