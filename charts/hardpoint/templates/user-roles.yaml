{{- /* These are for people, and are bound to nobody. */ -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "hardpoint.clusterMetadata" (list . "access" "hardpoint-view") }}
rules:
  - {apiGroups: [""], resources: [nodes, pods, events, namespaces], verbs: [get, list]}
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
  - {apiGroups: [apps], resources: [daemonsets, deployments, replicasets, statefulsets], verbs: [get, list]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingadmissionpolicies, validatingadmissionpolicybindings]
    verbs: [get, list]
  {{- /* RBAC is asked first, so even a cluster without DRA would refuse these, and doctor would warn. */}}
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, resourceclaims, resourceclaimtemplates, resourceslices]
    verbs: [get, list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "hardpoint.clusterMetadata" (list . "access" "hardpoint-cordon") }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list]}
