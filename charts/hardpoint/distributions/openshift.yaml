# OpenShift. Written from its documentation, and not run there: see docs/install.md#distributions.
openshift: true
agent:
  seLinuxType: spc_t # container_t may not connect to the kubelet's sockets
host:
  criSocket: /var/run/crio/crio.sock
  cniBinDir: /var/lib/cni/bin
