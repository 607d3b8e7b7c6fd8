{{- if (.Values.networkPolicy).enabled }}
{{- $components := list "agent" }}
{{- if include "hardpoint.hasWebhook" . }}{{ $components = append $components "webhook" }}{{ end }}
{{- range $component := $components }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "hardpoint.metadata" (list $ $component (print "hardpoint-" $component)) }}
spec:
  podSelector:
    matchLabels:
      {{- include "hardpoint.selector" $component | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http, protocol: TCP}]
      {{- with $.Values.networkPolicy.from }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- if eq $component "webhook" }}
    {{- /* No selector names the API server, and a mistake here would stop every SGX pod. */}}
    - ports: [{port: https, protocol: TCP}]
    {{- end }}
{{- end }}
{{- end }}
