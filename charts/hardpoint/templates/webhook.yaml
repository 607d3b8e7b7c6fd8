{{- if include "hardpoint.hasWebhook" . }}
{{- $webhook := .Values.webhook }}
{{- $aliases := $webhook.epcAliases | default list }}
{{- $issued := $webhook.certManager.enabled }}
{{- $annotations := deepCopy ($webhook.podAnnotations | default dict) }}
{{- /* `helm upgrade --reuse-values` brings no default for a value that is new to the chart. */}}
{{- $webhook = merge (deepCopy $webhook) (dict "port" 9443 "metricsPort" 8080 "timeoutSeconds" 10) }}
{{- if eq (int $webhook.port) (int $webhook.metricsPort) }}{{ fail "webhook.port and webhook.metricsPort must differ" }}{{ end }}
{{- if .Values.openshift }}{{ $_ := set $annotations "openshift.io/required-scc" (include "hardpoint.webhookScc" .) }}{{ end -}}
apiVersion: v1
kind: ServiceAccount
{{ include "hardpoint.metadata" (list . "webhook" "hardpoint-webhook") }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "hardpoint.metadata" (list . "webhook" "hardpoint-webhook") }}
spec:
  replicas: {{ int $webhook.replicas }}
  selector:
    matchLabels:
      {{- include "hardpoint.selector" "webhook" | nindent 6 }}
  strategy:
    {{- if $webhook.hostNetwork }}
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # a new pod may need the old one's ports
    {{- else }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  template:
    metadata:
      labels:
        {{- $labels := include "hardpoint.labels" (list . "webhook") | fromYaml }}
        {{- merge $labels ($webhook.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with $annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: hardpoint-webhook
      automountServiceAccountToken: {{ not $issued }}
      enableServiceLinks: false
      priorityClassName: {{ quote $webhook.priorityClassName }}
      {{- if .Values.image.pullSecrets }}{{ include "hardpoint.pullSecrets" .Values.image | nindent 6 }}{{ end }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") ($webhook.nodeSelector | default dict) | toJson }}
      {{- if $webhook.hostNetwork }}
      hostNetwork: true
      {{- end }}
      {{- with $webhook.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $webhook.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "hardpoint.selector" "webhook" | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: webhook
          {{- include "hardpoint.image" (list . .Values.image) | nindent 10 }}
          args:
            - webhook
            - --listen=:{{ int $webhook.port }}
            - --metrics-listen=:{{ int $webhook.metricsPort }}
            {{- if $issued }}
            - --cert-dir=/etc/hardpoint/tls
            {{- end }}
            {{- range $aliases }}
            - {{ print "--epc-alias=" . | quote }}
            {{- end }}
          {{- with $webhook.env }}
          env:
            {{- include "hardpoint.env" . | trim | nindent 12 }}
          {{- end }}
          ports:
            - {name: https, containerPort: {{ int $webhook.port }}, protocol: TCP}
            - {name: http, containerPort: {{ int $webhook.metricsPort }}, protocol: TCP}
          {{- include "hardpoint.probes" . | nindent 10 }}
          resources:
            {{- toYaml $webhook.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      {{- if $issued }}
          volumeMounts:
            - {name: tls, mountPath: /etc/hardpoint/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: hardpoint-webhook-issued}
      {{- end }}
---
apiVersion: v1
kind: Service
{{ include "hardpoint.metadata" (list . "webhook" "hardpoint-webhook") }}
spec:
  selector:
    {{- include "hardpoint.selector" "webhook" | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https, protocol: TCP}
{{- if $webhook.podDisruptionBudget }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "hardpoint.metadata" (list . "webhook" "hardpoint-webhook") }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "hardpoint.selector" "webhook" | nindent 6 }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
{{ include "hardpoint.clusterMetadata" (list . "webhook" "hardpoint") }}
  {{- if $issued }}
  annotations:
    cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/hardpoint-webhook
  {{- end }}
webhooks:
  - name: sgx.mutator.webhooks.intel.com
    clientConfig: # the caBundle is set by the webhook, or by cert-manager
      service: {namespace: {{ quote .Release.Namespace }}, name: hardpoint-webhook, path: /mutate--v1-pod}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: "*"}
    admissionReviewVersions: [v1]
    sideEffects: None
    reinvocationPolicy: IfNeeded
    failurePolicy: {{ $webhook.failurePolicy }}
    timeoutSeconds: {{ int $webhook.timeoutSeconds }}
    {{- with $webhook.namespaceSelector }}
    namespaceSelector: {{ toJson . }}
    {{- end }}
    matchConditions:
      - name: names-an-sgx-resource
        {{- $sgx := "k.startsWith('sgx.intel.com/')" }}
        {{- with $aliases }}{{ $sgx = printf "%s || k in %s" $sgx (toJson .) }}{{ end }}
        expression: >-
          (object.spec.containers + (has(object.spec.initContainers) ? object.spec.initContainers : []))
          .exists(c, has(c.resources) && (
          (has(c.resources.limits) && c.resources.limits.exists(k, {{ $sgx }})) ||
          (has(c.resources.requests) && c.resources.requests.exists(k, {{ $sgx }}))))
{{- end }}
