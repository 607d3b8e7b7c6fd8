# Google Kubernetes Engine, Standard. Not run there: see docs/install.md#distributions.
priorityQuota: true # without it, GKE refuses pods of the system-* priority classes outside kube-system
host:
  cniBinDir: /home/kubernetes/bin
