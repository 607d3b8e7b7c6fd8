{{- /*
RBAC cannot say "only its own node", so these do. The API server knows the node from the pod's token.
Takes (list $ NAME RULE). An Eviction says nothing of its pod but the name, so the policy `pods` gets each pod
of the namespace as its `params`. That is costly, and so is done only for the evictions that have our label.
*/}}
{{- define "hardpoint.policy" }}
{{- $root := first . }}
{{- $name := printf "hardpoint-agent-%s" (index . 1) }}
{{- $needsPods := eq (index . 1) "pods" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "hardpoint.clusterMetadata" (list $root "agent" $name) }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
  {{- if $needsPods }}
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "hardpoint.clusterMetadata" (list $root "agent" $name) }}
spec:
  failurePolicy: Fail
  {{- if $needsPods }}
  paramKind: {apiVersion: v1, kind: Pod}
  {{- end }}
  matchConstraints:
    # The defaults, written out so that the stored object equals this one.
    matchPolicy: Equivalent
    namespaceSelector: {}
    {{- if $needsPods }}
    objectSelector: {matchExpressions: [{key: hardpoint/eviction, operator: Exists}]}
    {{- else }}
    objectSelector: {}
    {{- end }}
    resourceRules:
      - {{ last . }}
  matchConditions:
    - name: from-an-agent
      {{- /*
      This covers every pool's account, from the moment that it exists until its last token has gone.
      It names no namespace, and allows a prefix, because kustomize changes both and would not see them here.
      */}}
      expression: request.userInfo.username.matches("^system:serviceaccount:[^:]+:[^:]*hardpoint-agent")
  variables:
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("")
{{- end }}

{{- /* The keys that differ between the old and the new object, in the map at this CEL path. */}}
{{- define "hardpoint.changedKeys" -}}
[[dyn(oldObject){{ . }}.orValue({}), dyn(object){{ . }}.orValue({})]].map(pair,
  pair[0].filter(key, !(key in pair[1])) +
  pair[1].filter(key, !(key in pair[0]) || pair[0][key] != pair[1][key]))[0]
{{- end }}

{{- if .Values.policy.enabled }}
{{- $taints := list }}
{{- $cleanup := false }}
{{- range include "hardpoint.pools" . | fromJsonArray }}
{{- if .cleanup }}{{ $cleanup = true }}{{ end }}
{{- if and .startupTaint.key (not .observe) }}{{ $taints = append $taints .startupTaint.key | uniq }}{{ end }}
{{- end }}

{{- include "hardpoint.policy" (list . "nodes" `{apiGroups: [""], apiVersions: [v1], resources: [nodes, nodes/status], operations: [UPDATE], scope: "*"}`) }}
    {{- range $name, $path := dict
      "metadata" ".?metadata" "labels" ".metadata.?labels" "annotations" ".metadata.?annotations" "spec" ".?spec"
      "status" ".?status" "capacity" ".?status.?capacity" "allocatable" ".?status.?allocatable" }}
    - name: changed_{{ $name }}
      expression: |-
        {{- include "hardpoint.changedKeys" $path | nindent 8 }}
    {{- end }}
  validations:
    - expression: variables.node != "" && object.metadata.name == variables.node
      message: an agent may change only the Node that it runs on
      reason: Forbidden
    - expression: |-
        variables.changed_metadata.all(key, key in ["labels", "annotations", "managedFields", "resourceVersion", "generation"]) &&
        variables.changed_spec.all(key, key == "taints") &&
        variables.changed_status.all(key, key in ["capacity", "allocatable"])
      message: an agent may change only a Node's labels, annotations, extended resources and startup taint
      reason: Forbidden
    - expression: |-
        variables.changed_labels.all(key,
          {{ .Values.policy.labelPrefixes | default list | toJson }}.exists(prefix, key.startsWith(prefix)))
      message: an agent may change only the labels in the chart's policy.labelPrefixes
      reason: Forbidden
    - expression: |-
        variables.changed_annotations.all(key, !key.startsWith("cordon.hardpoint/")
          {{- if $cleanup }} || !(key in object.metadata.?annotations.orValue({})){{ end }})
      message: an agent may change no cordon, and remove them only during cleanup
      reason: Forbidden
    - expression: |-
        variables.changed_annotations.all(key, key.startsWith("cordon.hardpoint/") ||
          {{ prepend (.Values.policy.annotationPrefixes | default list) "hardpoint/" | toJson }}.exists(prefix, key.startsWith(prefix)))
      message: an agent may change only the annotations in the chart's policy.annotationPrefixes
      reason: Forbidden
    - expression: |-
        (variables.changed_capacity + variables.changed_allocatable).all(key,
          key.contains("/") && !key.contains("kubernetes.io/"))
      message: an agent may change only extended resources
      reason: Forbidden
    - expression: |-
        object.spec.?taints.orValue([]).all(taint, taint in oldObject.spec.?taints.orValue([])) &&
        oldObject.spec.?taints.orValue([]).all(taint,
          taint in object.spec.?taints.orValue([]) || taint.key in {{ toJson $taints }})
      message: an agent may remove its startup taint, and change no other
      reason: Forbidden

{{- include "hardpoint.policy" (list . "events" `{apiGroups: [""], apiVersions: [v1], resources: [events], operations: [CREATE], scope: "*"}`) }}
  validations:
    - expression: |-
        variables.node != "" && dyn(object).?source.?host.orValue("") == variables.node &&
        dyn(object).source.?component.orValue("") == "hardpoint"
      message: an agent may raise Events only as hardpoint on its own node
      reason: Forbidden

{{- if include "hardpoint.accounts" . | contains "\"replace\"" }}
{{- $evictions := `{apiGroups: [""], apiVersions: [v1], resources: [pods/eviction], operations: [CREATE], scope: "*"}` }}
{{- include "hardpoint.policy" (list . "evictions" $evictions) }}
  validations:
    - expression: object.metadata.?labels[?"hardpoint/eviction"].hasValue()
      message: an agent must label its evictions, so that they are checked
      reason: Forbidden
    - expression: '!dyn(object).?deleteOptions.?gracePeriodSeconds.hasValue()'
      message: an agent may not change a pod's grace period
      reason: Forbidden
{{- include "hardpoint.policy" (list . "pods" $evictions) }}
    - name: other
      expression: params.metadata.name != request.name
  validations:
    - expression: variables.other || (variables.node != "" && params.spec.?nodeName.orValue("") == variables.node)
      message: an agent may evict only pods of the node that it runs on
      reason: Forbidden
    - expression: |-
        variables.other ||
        params.metadata.?ownerReferences.orValue([]).exists(owner, owner.?controller.orValue(false) && owner.kind != "Node")
      message: an agent may evict only pods that a controller replaces
      reason: Forbidden
{{- end }}

{{- if include "hardpoint.accounts" . | contains "\"ports\"" }}
{{- include "hardpoint.policy" (list . "claims" `{apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceclaims/status], operations: [UPDATE], scope: "*"}`) }}
    {{- range $name, $path := dict "metadata" ".?metadata" "status" ".?status" }}
    - name: changed_{{ $name }}
      expression: |-
        {{- include "hardpoint.changedKeys" $path | nindent 8 }}
    {{- end }}
    - name: before
      expression: dyn(oldObject).?status.?devices.orValue([])
    - name: after
      expression: dyn(object).?status.?devices.orValue([])
  validations:
    - expression: |-
        variables.changed_metadata.all(key, key in ["managedFields", "resourceVersion"]) &&
        variables.changed_status.all(key, key == "devices")
      message: an agent may change only status.devices of a claim
      reason: Forbidden
    - expression: |-
        variables.node != "" &&
        variables.before.all(each, each in variables.after || (each.driver == "dra.hardpoint" && each.pool == variables.node)) &&
        variables.after.all(each, each in variables.before || (each.driver == "dra.hardpoint" && each.pool == variables.node))
      message: an agent may change only the status of hardpoint's devices on the node that it runs on
      reason: Forbidden
{{- end }}

{{- if include "hardpoint.hasDra" . }}
{{- include "hardpoint.policy" (list . "slices" `{apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceslices], operations: [CREATE, UPDATE, DELETE], scope: "*"}`) }}
    - name: slice
      expression: 'request.operation == "DELETE" ? oldObject : object'
  validations:
    - expression: |-
        variables.node != "" && variables.slice.spec.?nodeName.orValue("") == variables.node &&
        variables.slice.spec.pool.name == variables.node && variables.slice.spec.driver == "dra.hardpoint"
      message: an agent may change only hardpoint's ResourceSlices of the node that it runs on
      reason: Forbidden
{{- end }}
{{- end }}
