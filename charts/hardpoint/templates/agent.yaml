{{- if not (dig "enabled" true .Values.AsMap) }}
{{- fail "enabled is false, but no parent chart acts on it; give the dependency `condition: hardpoint.enabled`" }}
{{- end }}
{{- range $pool := include "hardpoint.pools" . | fromJsonArray }}
{{- $host := $.Values.host }}
{{- $mounts := include "hardpoint.mounts" (list $ $pool) | fromJsonArray }}
{{- $port := .needs.hostNetwork | ternary (int .hostNetworkPort) 8080 }}
{{- $annotations := .podAnnotations | default dict }}
{{- if $.Values.openshift }}{{ $_ := set $annotations "openshift.io/required-scc" "privileged" }}{{ end }}
{{- if .rollOnConfigChange }}
{{- /* Agents reload a ConfigMap all at once. In the pod, a config lasts exactly as long as the pod does. */}}
{{- $_ := set $annotations "hardpoint/config" (toYaml .config) }}
{{- else }}
{{- with include "hardpoint.startSettings" . }}{{ $_ := set $annotations "hardpoint/start-settings" . }}{{ end }}
---
apiVersion: v1
kind: ConfigMap
{{ include "hardpoint.metadata" (list $ "agent" .objectName) }}
data:
  config.yaml: |
    {{- toYaml .config | nindent 4 }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
{{ include "hardpoint.metadata" (list $ "agent" .objectName) }}
spec:
  selector:
    matchLabels:
      {{- include "hardpoint.selector" "agent" | nindent 6 }}
      hardpoint/pool: {{ quote .name }}
  minReadySeconds: {{ int .minReadySeconds }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0 # the kubelet confuses two plugins for one resource
      {{- /* Cleanup waits five minutes for each kubelet, so nodes must not take turns. */}}
      maxUnavailable: {{ .cleanup | ternary "100%" .maxUnavailable }}
  template:
    metadata:
      labels:
        {{- $labels := include "hardpoint.labels" (list $ "agent") | fromYaml }}
        {{- merge $labels (dict "hardpoint/pool" .name) (.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with $annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ .account }}
      enableServiceLinks: false # a Service called hardpoint would set HARDPOINT_* variables
      priorityClassName: {{ quote .priorityClassName }}
      {{- if .image.pullSecrets }}{{ include "hardpoint.pullSecrets" .image | nindent 6 }}{{ end }}
      {{- if .needs.hostNetwork }}
      hostNetwork: true
      {{- end }}
      {{- with .nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- range .nodeTerms }}
              - matchExpressions:
                  {{- toYaml . | nindent 18 }}
              {{- end }}
      {{- $tolerations := .tolerations | default list }}
      {{- with .startupTaint.key }}{{ $tolerations = append $tolerations (dict "key" . "operator" "Exists") }}{{ end }}
      tolerations:
        {{- toYaml $tolerations | nindent 8 }}
      securityContext:
        runAsUser: 0 # the kubelet's sockets and directories are root's
        seccompProfile: {type: RuntimeDefault}
        {{- with .seLinuxType }}
        seLinuxOptions: {type: {{ quote . }}}
        {{- end }}
      {{- $reserves := include "hardpoint.nitroReserve" (list $ $pool) }}
      {{- with $reserves }}{{ . | nindent 6 }}{{ end }}
      containers:
        - name: agent
          {{- include "hardpoint.image" (list $ .image) | nindent 10 }}
          args: {{ .cleanup | ternary "[cleanup, --stay]" "[agent]" }}
          # Variables and not flags, so that `kubectl exec ... hardpoint doctor` has them too.
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- $env := dict
              "HARDPOINT_CONFIG" "/etc/hardpoint/config.yaml"
              "HARDPOINT_HOST_ROOT" "/host"
              "HARDPOINT_LISTEN" ":8080"
              "HARDPOINT_KUBELET_ROOT" $host.kubeletRoot
              "HARDPOINT_PLUGIN_DIRECTORY" $host.pluginDirectory
              "HARDPOINT_STATE_DIR" (include "hardpoint.stateDir" $)
              "HARDPOINT_CDI_DIR" $host.cdiDir }}
            {{- if .needs.hostNetwork }}
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIPs}}}
            {{- /* Listen on the node's own address only: its other ports may face an exchange. */}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- $_ := set $env "HARDPOINT_LISTEN" (printf "[$(POD_IP)]:%d" $port) }}
            {{- end }}
            {{- if not (or .rollOnConfigChange .observe) }}{{ $_ := set $env "HARDPOINT_CONFIG_MAP" .objectName }}{{ end }}
            {{- if .needs.runtime }}{{ $_ := set $env "HARDPOINT_CRI_SOCKET" (print "/runtime" $host.criSocket) }}{{ end }}
            {{- if .needs.nri }}{{ $_ := set $env "HARDPOINT_NRI_SOCKET" $host.nriSocket }}{{ end }}
            {{- if .needs.ipam }}{{ $_ := set $env "HARDPOINT_CNI_BIN_DIR" $host.cniBinDir }}{{ end }}
            {{- if .observe }}
            {{- $_ := set $env "HARDPOINT_OBSERVE" "true" }}
            {{- else if .startupTaint.key }}
            {{- $_ := set $env "HARDPOINT_STARTUP_TAINT" .startupTaint.key }}
            {{- with .startupTaint.expect }}{{ $_ = set $env "HARDPOINT_EXPECT" (join "," .) }}{{ end }}
            {{- end }}
            {{- include "hardpoint.env" (merge $env (.env | default dict)) | trim | nindent 12 }}
          ports:
            - {name: http, containerPort: {{ $port }}, protocol: TCP}
          {{- include "hardpoint.probes" . | nindent 10 }}
          resources:
            {{- toYaml .resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              {{- if .needs.moving }}
              add:
                - NET_ADMIN # to move a link, or set a virtual function's VLAN
                {{- if and .needs.entering .needs.announcing }}
                - NET_RAW # to announce its address
                {{- end }}
                {{- if .needs.entering }}
                - SYS_ADMIN # to enter a pod's network namespace
                {{- end }}
              {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/hardpoint, readOnly: true}
            {{- range $mounts }}
            - {{ toYaml .mount | nindent 14 | trim }}
            {{- end }}
      volumes:
        - name: config
          {{- if .rollOnConfigChange }}
          downwardAPI:
            items:
              - {path: config.yaml, fieldRef: {fieldPath: "metadata.annotations['hardpoint/config']"}}
          {{- else }}
          configMap: {name: {{ .objectName }}}
          {{- end }}
        {{- if $reserves }}
        - {name: writable-sys, hostPath: {path: {{ print $host.root "/sys" | clean | quote }}, type: Directory}}
        {{- end }}
        {{- range $mounts }}
        - {{ toYaml .volume | nindent 10 | trim }}
        {{- end }}
{{- end }}
