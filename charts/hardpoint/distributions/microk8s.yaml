# MicroK8s. Written from its documentation, and not run there: see docs/install.md#distributions.
host:
  kubeletRoot: /var/snap/microk8s/common/var/lib/kubelet
  criSocket: /var/snap/microk8s/common/run/containerd.sock
  cniBinDir: /var/snap/microk8s/current/opt/cni/bin
