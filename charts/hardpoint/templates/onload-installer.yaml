{{- define "hardpoint.installerPod" -}}
{{- $installer := .Values.onloadInstaller }}
{{- $installs := eq $installer.action "install" }}
{{- $local := and $installs (hasPrefix "/" $installer.source) }}
{{- $state := include "hardpoint.stateDir" . }}
{{- $podResources := print .Values.host.kubeletRoot "/pod-resources" | clean }}
{{- $tarball := print "/tarball/" (base $installer.source) }}
{{- if and $installs (not (and $installer.source $installer.sha256)) }}
{{- fail "onloadInstaller: an install needs source and sha256" }}
{{- end -}}
metadata:
  labels:
    {{- merge (include "hardpoint.selector" "onload-installer" | fromYaml) (.Values.commonLabels | default dict) | toYaml | nindent 4 }}
spec:
  nodeName: {{ quote $installer.node }}
  restartPolicy: Never
  serviceAccountName: hardpoint-onload-installer
  automountServiceAccountToken: false
  enableServiceLinks: false
  {{- if .Values.image.pullSecrets }}{{ include "hardpoint.pullSecrets" .Values.image | nindent 2 }}{{ end }}
  hostPID: true
  hostNetwork: true
  dnsPolicy: ClusterFirstWithHostNet
  terminationGracePeriodSeconds: 600
  tolerations:
    - operator: Exists
  containers:
    - name: installer
      {{- include "hardpoint.image" (list . .Values.image) | nindent 6 }}
      args:
        - onload
        - {{ $installer.action }}
        - --in-pod
        - {{ print "--state-dir=" $state | quote }}
        - {{ print "--kubelet-root=" .Values.host.kubeletRoot | quote }}
        {{- if $installer.dryRun }}
        - --dry-run
        {{- end }}
        {{- if $installs }}
        - --sha256={{ $installer.sha256 }}
        - {{ $local | ternary $tarball $installer.source | replace "$" "$$" | quote }}
        {{- end }}
      env:
        - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIPs}}}
      resources: # no limit: the compiler runs in this container's cgroup
        requests: {cpu: 100m, memory: 256Mi}
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext: {privileged: true, runAsUser: 0, readOnlyRootFilesystem: true}
      volumeMounts:
        - {name: state, mountPath: {{ quote $state }}}
        - {name: pod-resources, mountPath: {{ quote $podResources }}, readOnly: true}
        {{- if $local }}
        - {name: tarball, mountPath: {{ quote $tarball }}, readOnly: true}
        {{- end }}
  volumes:
    - {name: state, hostPath: {path: {{ quote $state }}, type: DirectoryOrCreate}}
    - {name: pod-resources, hostPath: {path: {{ quote $podResources }}, type: Directory}}
    {{- if $local }}
    - {name: tarball, hostPath: {path: {{ quote $installer.source }}, type: File}}
    {{- end }}
{{- end }}

{{- if .Values.onloadInstaller.node }}
{{- $pod := include "hardpoint.installerPod" . -}}
apiVersion: v1
kind: ServiceAccount
{{ include "hardpoint.metadata" (list . "onload-installer" "hardpoint-onload-installer") }}
---
apiVersion: batch/v1
kind: Job
{{- /* A Job cannot be changed, so other settings make another one. */}}
{{ include "hardpoint.metadata" (list . "onload-installer" (print "hardpoint-onload-installer-" (sha256sum $pod | trunc 8))) }}
spec:
  backoffLimit: 0
  template:
    {{- $pod | nindent 4 }}
{{- end }}
