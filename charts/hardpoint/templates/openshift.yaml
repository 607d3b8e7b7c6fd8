{{- if .Values.openshift }}
{{- /* Of the stock SCCs, only privileged allows both hostPath and an SELinux type. The pods ask for no more than elsewhere. */}}
{{- $constraints := dict "agent" "privileged" }}
{{- if include "hardpoint.hasWebhook" . }}{{ $_ := set $constraints "webhook" (include "hardpoint.webhookScc" .) }}{{ end }}
{{- if .Values.onloadInstaller.node }}{{ $_ := set $constraints "onload-installer" "privileged" }}{{ end }}
{{- range $component, $scc := $constraints }}
{{- $name := printf "hardpoint-%s-scc" $component }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "hardpoint.metadata" (list $ $component $name) }}
rules:
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [{{ $scc }}], verbs: [use]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "hardpoint.metadata" (list $ $component $name) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  {{- range eq $component "agent" | ternary (include "hardpoint.accounts" $ | fromJson | keys | sortAlpha) (list (print "hardpoint-" $component)) }}
  - {kind: ServiceAccount, name: {{ . }}, namespace: {{ quote $.Release.Namespace }}}
  {{- end }}
{{- end }}
{{- end }}
