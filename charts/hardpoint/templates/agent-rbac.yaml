{{- $untaints := false }}
{{- range include "hardpoint.pools" . | fromJsonArray }}
{{- $untaints = or $untaints (and .startupTaint.key (not .observe)) }}
{{- end }}
{{- /* A pool that needs more than the others has an account of its own, so that their tokens gain nothing. */}}
{{- range $name, $rights := include "hardpoint.accounts" . | fromJson }}
---
apiVersion: v1
kind: ServiceAccount
{{ include "hardpoint.metadata" (list $ "agent" $name) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "hardpoint.clusterMetadata" (list $ "agent" $name) }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch{{ if $untaints }}, patch{{ end }}]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- if include "hardpoint.hasDra" $ }}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  {{- end }}
  {{- if has "ports" $rights }}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims/status], verbs: [patch]}
  {{- /* Later Kubernetes releases ask for this as well. */}}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims/driver], resourceNames: [dra.hardpoint], verbs: ["associated-node:patch"]}
  {{- end }}
  {{- if or (has "restart" $rights) (has "replace" $rights) }}
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  {{- end }}
  {{- if has "replace" $rights }}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  {{- end }}
---
{{ include "hardpoint.binding" (list $ "agent" $name "ClusterRole") }}
{{- $configMaps := list }}
{{- range include "hardpoint.pools" $ | fromJsonArray }}
{{- if and (eq .account $name) (not (or .rollOnConfigChange .observe)) }}{{ $configMaps = append $configMaps .objectName }}{{ end }}
{{- end }}
{{- if $configMaps }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "hardpoint.metadata" (list $ "agent" $name) }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: {{ toJson $configMaps }}, verbs: [list, watch]}
---
{{ include "hardpoint.binding" (list $ "agent" $name "Role") }}
{{- end }}
{{- end }}
