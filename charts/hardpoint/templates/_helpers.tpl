{{/* Object names are fixed: a cluster has one hardpoint, as a node has one agent. */}}

{{- define "hardpoint.selector" -}}
app.kubernetes.io/name: hardpoint
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "hardpoint.labels" -}}
{{- $root := first . -}}
{{- $labels := include "hardpoint.selector" (last .) | fromYaml }}
{{- $_ := set $labels "app.kubernetes.io/instance" $root.Release.Name }}
{{- $_ = set $labels "app.kubernetes.io/version" $root.Chart.AppVersion }}
{{- $_ = set $labels "app.kubernetes.io/managed-by" $root.Release.Service }}
{{- merge $labels ($root.Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{/* Takes (list $ COMPONENT NAME). */}}
{{- define "hardpoint.clusterMetadata" -}}
metadata:
  name: {{ last . }}
  labels:
    {{- include "hardpoint.labels" (initial .) | nindent 4 }}
{{- end }}

{{- define "hardpoint.metadata" -}}
{{ include "hardpoint.clusterMetadata" . }}
  namespace: {{ (first .).Release.Namespace | quote }}
{{- end }}

{{/* Binds an account to the role of the same name. Takes (list $ COMPONENT NAME Role|ClusterRole). */}}
{{- define "hardpoint.binding" -}}
{{- $root := first . }}
{{- $name := index . 2 -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ last . }}Binding
{{ include (eq (last .) "Role" | ternary "hardpoint.metadata" "hardpoint.clusterMetadata") (list $root (index . 1) $name) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ last . }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $root.Release.Namespace | quote }}}
{{- end }}

{{/* Takes (list $ IMAGE). */}}
{{- define "hardpoint.image" -}}
{{- $image := last . -}}
image: {{ printf "%s:%s" $image.repository ($image.tag | default (first .).Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{- define "hardpoint.pullSecrets" -}}
imagePullSecrets:
{{- range .pullSecrets }}
  - name: {{ quote . }}
{{- else }} []
{{- end }}
{{- end }}

{{- define "hardpoint.env" -}}
{{- range $name, $value := . }}
- {name: {{ quote $name }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
{{- end }}
{{- end }}

{{- define "hardpoint.probes" -}}
startupProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 120
livenessProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 20
  timeoutSeconds: 5
readinessProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 5
  timeoutSeconds: 5
{{- end }}

{{/* Under the kubelet's plugins, cleanup can remove it without mounting all of /var/lib. */}}
{{- define "hardpoint.stateDir" -}}
{{ .Values.host.stateDir | default (printf "%s/plugins/hardpoint" .Values.host.kubeletRoot) | clean }}
{{- end }}

{{/* These two are empty for false. */}}
{{- define "hardpoint.hasDra" -}}
{{ if and .Values.dra.enabled (semverCompare ">=1.34.0-0" .Capabilities.KubeVersion.Version) }}true{{ end }}
{{- end }}

{{/* An install that only observes must not change pods either. */}}
{{- define "hardpoint.hasWebhook" -}}
{{- $pools := include "hardpoint.pools" . | fromJsonArray }}
{{- $acts := empty $pools }}
{{- range $pools }}{{ $acts = or $acts (not .observe) }}{{ end }}
{{- if and .Values.webhook.enabled $acts }}true{{ end }}
{{- end }}

{{/* Of OpenShift's stock SCCs, only privileged allows both the node's network and a fixed user. */}}
{{- define "hardpoint.webhookScc" -}}
{{ .Values.webhook.hostNetwork | default false | ternary "privileged" "nonroot-v2" }}
{{- end }}
