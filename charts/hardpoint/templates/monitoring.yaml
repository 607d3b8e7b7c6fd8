{{- define "hardpoint.monitoringMetadata" -}}
metadata:
  name: hardpoint
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- $labels := include "hardpoint.labels" (list . "monitoring") | fromYaml }}
    {{- merge $labels (.Values.monitoring.labels | default dict) | toYaml | nindent 4 }}
{{- end }}

{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "hardpoint.monitoringMetadata" . }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: hardpoint
  podMetricsEndpoints:
    - port: http
      honorLabels: true # hardpoint_device_held names the pod that holds, not the agent
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "hardpoint.monitoringMetadata" . }}
spec:
  {{- $alerts := .Files.Get "alerts.yaml" }}
  {{- with .Values.monitoring.docsUrl }}
  {{- $alerts = replace "runbook_url: docs/" (printf "runbook_url: %s/" (trimSuffix "/" .)) $alerts }}
  {{- end }}
  {{- $alerts | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: hardpoint-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- $labels := include "hardpoint.labels" (list . "monitoring") | fromYaml }}
    {{- merge $labels (.Values.monitoring.labels | default dict) (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  hardpoint.json: |
    {{- .Files.Get "dashboard.json" | nindent 4 }}
{{- end }}
