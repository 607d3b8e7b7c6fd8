# docs/install.md explains these.

image:
  repository: localhost/hardpoint
  tag: "" # default: the chart's appVersion. TAG@sha256:... pins a digest
  pullPolicy: IfNotPresent
  pullSecrets: [] # names of Secrets

commonLabels: {} # for every object and pod

# The agent's config file: docs/install.md#configuration. Quote USB and PCI IDs, and versions.
config: {}

# The default pool, which runs on every node that no named pool selects.
# Named pools inherit all of this but enabled and nodeSelector.
agent:
  enabled: true
  nodeSelector: {}
  nodeRequirements: [] # node affinity matchExpressions
  tolerations:
    - operator: Exists
  observe: false # register and write nothing; log the differences from what the kubelet has
  cleanup: false # run `hardpoint cleanup` in place of the agent
  rollOnConfigChange: false # a config change replaces agents node by node, and does not reach all at once
  maxUnavailable: 1
  minReadySeconds: 0
  startupTaint:
    key: "" # removed from the node once...
    expect: [] # ...each RESOURCE[=AMOUNT] is allocatable
  nitroReserve: {} # {cpus: 2, memory: 4Gi} runs `hardpoint nitro reserve` before the agent: docs/enclaves.md
  extraHostPaths: [] # what `devices` names outside /dev and /sys; mounted read-only under /host
  runtimeSocket: true # false withholds the container runtime's socket from a pool that would get it
  hostNetworkPort: 9743 # health and metrics of pools with pci, or onload.mode multus or exclusive
  env: {}
  resources:
    requests: {cpu: 10m, memory: 64Mi}
    limits: {memory: 128Mi}
  priorityClassName: system-node-critical
  seLinuxType: ""
  podLabels: {}
  podAnnotations: {}

# By name. Each needs a nodeSelector, and may set config, image and any key of agent.
pools: {}

host:
  kubeletRoot: /var/lib/kubelet
  pluginDirectory: /var/lib/kubelet/device-plugins # the kubelet's --root-dir does not move it
  stateDir: "" # default: <kubeletRoot>/plugins/hardpoint
  cdiDir: /var/run/cdi
  criSocket: /run/containerd/containerd.sock
  nriSocket: /var/run/nri/nri.sock # only for ports through DRA
  netnsDir: /var/run/netns
  # Only for pools with ipam: the plugins, and the directories that they write to.
  cniBinDir: /opt/cni/bin
  ipamPaths: [/var/lib/cni/networks]
  # Where Onload's libraries, profiles and control plane are. Each must exist on every node.
  onloadPaths: [/opt, /sbin, /usr]
  root: / # or a tree from `hardpoint simulate`: its devices are advertised, but pods need the real files

webhook:
  enabled: true
  replicas: 2
  failurePolicy: Fail # of pods that name an SGX resource; no other pod reaches the webhook
  timeoutSeconds: 10
  namespaceSelector: {} # SGX pods of other namespaces are admitted unchanged, and get no device
  podDisruptionBudget: false # true keeps one pod running, and so hangs a drain if no other node takes it
  hostNetwork: false # for an API server that cannot reach pods' addresses
  port: 9443
  metricsPort: 8080
  epcAliases: [] # other plugins' names for EPC in MiB, such as alibabacloud.com/sgx_epc_MiB
  certManager:
    enabled: false # otherwise the webhook keeps its own certificate
    issuerRef: {} # default: a CA of its own
  nodeSelector: {}
  affinity: {}
  tolerations: []
  env: {}
  resources:
    requests: {cpu: 10m, memory: 64Mi}
    limits: {memory: 128Mi}
  priorityClassName: system-cluster-critical
  podLabels: {}
  podAnnotations: {}

dra:
  enabled: true # DeviceClasses, and the agent's DRA permissions and mounts; left out before Kubernetes 1.34
  extendedResources: false # let plain resource limits select DRA devices; needs the gate DRAExtendedResource
  classes: {} # DeviceClasses of other packages' providers, as `hardpoint classes PROVIDER` prints them

# Confines each agent to its own Node, slices and Events.
policy:
  enabled: true
  nitroWarnings: true # also have kubectl warn of a Nitro pod that cannot start its enclave
  labelPrefixes: [sgx.intel.com/, intel.feature.node.kubernetes.io/sgx]
  annotationPrefixes: [device.sfc.onload-version]

networkPolicy:
  enabled: false
  from: [] # who may reach probes, metrics and pages: Prometheus and the API servers. Empty lets anyone

# A privileged Job on one node: docs/onload.md#from-a-job.
onloadInstaller:
  node: "" # empty: no Job
  action: install # or uninstall
  source: "" # an https URL, or a file on the node
  sha256: ""
  dryRun: false

monitoring:
  podMonitor: false
  alerts: false
  docsUrl: "" # where your copy of docs/ is, for each alert's runbook_url
  dashboard: false # a ConfigMap for Grafana's sidecar
  labels: {} # for Prometheus's selectors

priorityQuota: false # a ResourceQuota for the pods' priority classes, which GKE requires
openshift: false # let the pods use the SecurityContextConstraints they need
