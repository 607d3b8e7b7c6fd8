{{/* The init container of a pool that sets nitroReserve; empty for any other. Takes (list $ POOL). */}}
{{- define "hardpoint.nitroReserve" -}}
{{- $pool := last . }}
{{- $asked := $pool.nitroReserve | default dict }}
{{- /* cpus: 0 lets a pool decline what it would inherit. */}}
{{- if and $asked (ne (toString $asked.cpus) "0") }}
{{- if not (and $asked.cpus $asked.memory) }}
  {{- fail (printf "pool %s: nitroReserve needs both cpus and memory" $pool.name) }}
{{- end }}
{{- if not (or $pool.observe $pool.cleanup) -}}
initContainers:
  - name: nitro-reserve
    {{- include "hardpoint.image" (list (first .) $pool.image) | nindent 4 }}
    args:
      - nitro
      - reserve
      - --cpus={{ int $asked.cpus }}
      - {{ print "--memory=" $asked.memory | quote }}
      {{- with $asked.pageSize }}
      - {{ print "--page-size=" . | quote }}
      {{- end }}
      - --host-root=/host
      - --warn-only # running enclaves and the node's other hardware still need the agent
    resources:
      {{- toYaml $pool.resources | nindent 6 }}
    terminationMessagePolicy: FallbackToLogsOnError
    securityContext:
      readOnlyRootFilesystem: true
      allowPrivilegeEscalation: false
      capabilities:
        drop: [ALL]
        add: [SYS_ADMIN] # the driver demands it
    volumeMounts:
      - {name: writable-sys, mountPath: /host/sys}
{{- end }}
{{- end }}
{{- end }}

{{/* Not empty if a pool's agent serves Nitro Enclaves. Takes a POOL. */}}
{{- define "hardpoint.servesNitro" -}}
{{- $nitro := (include "hardpoint.foldedConfig" . | fromJson).nitro | default dict }}
{{- if not (or .observe (has (dig "enabled" true $nitro | toString) (list "false" "no" "off" "0"))) }}true{{ end }}
{{- end }}

{{/* Not empty if it also offers the enclave CPUs. AWS's variable beats the config. Takes a POOL. */}}
{{- define "hardpoint.advertisesNitroCpus" -}}
{{- $nitro := (include "hardpoint.foldedConfig" . | fromJson).nitro | default dict }}
{{- $advertises := has (dig "advertisecpus" false $nitro | toString) (list "true" "yes" "on" "1") }}
{{- $variable := dig "ENCLAVE_CPU_ADVERTISEMENT" "" (.env | default dict) | toString | lower }}
{{- if has $variable (list "1" "t" "true") }}{{ $advertises = true }}{{ end }}
{{- if has $variable (list "0" "f" "false") }}{{ $advertises = false }}{{ end }}
{{- if and $advertises (include "hardpoint.servesNitro" .) }}true{{ end }}
{{- end }}
