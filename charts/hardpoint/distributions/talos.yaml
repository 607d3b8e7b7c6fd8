# Talos Linux. Written from its documentation, and not run there: see docs/install.md#distributions.
# Talos enforces the baseline Pod Security level, which forbids hostPath. Before installing:
#   kubectl create namespace hardpoint
#   kubectl label namespace hardpoint pod-security.kubernetes.io/enforce=privileged
host:
  cdiDir: /run/cdi # the root is read-only; /run and /var are not
  onloadPaths: [] # Onload cannot be installed into it
