{{/* What a pool's pod sees of its node, as a JSON list of {volume, mount}. Takes (list $ POOL). */}}
{{- define "hardpoint.mounts" -}}
{{- $root := first . }}
{{- $pool := last . }}
{{- $host := $root.Values.host }}
{{- $mounts := list }}

{{/* Without recursiveReadOnly, mounts below these, such as /sys/fs/cgroup, would be writable. */}}
{{- $readOnly := dict "readOnly" true "recursiveReadOnly" "IfPossible" }}
{{- $types := dict }}
{{- range concat (list "/dev" "/proc" "/sys") ($pool.needs.onload | ternary ($host.onloadPaths | default list) list) }}
  {{- $_ := set $types (clean .) (eq (clean $host.root) "/" | ternary "Directory" "DirectoryOrCreate") }}
{{- end }}
{{/* Only udev knows which disks belong to a ZFS pool. */}}
{{- if $pool.needs.disks }}{{ $_ := set $types "/run/udev/data" "DirectoryOrCreate" }}{{ end }}
{{/* The runtime refuses a CDI spec that mounts an absent directory. */}}
{{- if $pool.needs.sharedQueues }}{{ $_ := set $types "/run/onload" "DirectoryOrCreate" }}{{ end }}
{{/* Mounting an absent /dev/x on its own would leave a directory where the driver wants its node. */}}
{{- range $extra := $pool.extraHostPaths }}
  {{- $seen := false }}
  {{- range keys $types }}{{ $seen = or $seen (hasPrefix (print . "/") (print (clean $extra) "/")) }}{{ end }}
  {{- if not $seen }}{{ $_ := set $types (clean $extra) "" }}{{ end }}
{{- end }}
{{- range $path, $type := $types }}
  {{- $mounts = append $mounts (dict "path" (print $host.root $path) "type" $type "at" (print "/host" $path) "how" $readOnly) }}
{{- end }}

{{/* The rest keep their host paths, which the agent passes to the kubelet and the runtime. */}}
{{- $follow := dict "mountPropagation" "HostToContainer" }}
{{/* Also while no provider uses DRA: after a switch back, claims still have to be unprepared. */}}
{{- $dra := and (include "hardpoint.hasDra" $root) (not $pool.observe) }}
{{- $plugins := clean (print $host.kubeletRoot "/plugins") }}
{{- $state := include "hardpoint.stateDir" $root }}
{{- $mounts = append $mounts (dict "path" $host.pluginDirectory "type" "Directory" "how" (dict "readOnly" $pool.observe)) }}
{{- $mounts = append $mounts (dict "path" (print $host.kubeletRoot "/pod-resources") "type" "Directory" "how" (dict "readOnly" true)) }}
{{- if $pool.cleanup }}
  {{/* A mount point cannot be removed, so cleanup gets the parent of the agent's directories. */}}
  {{- $mounts = append $mounts (dict "path" $plugins "type" "Directory" "how" $follow) }}
{{- else if $dra }}
  {{- $mounts = append $mounts (dict "path" (print $plugins "/dra.hardpoint") "type" "DirectoryOrCreate") }}
{{- end }}
{{- if not (or $pool.observe (and $pool.cleanup (eq (dir $state) $plugins))) }}
  {{- $mounts = append $mounts (dict "path" $state "type" "DirectoryOrCreate") }}
{{- end }}
{{- if or $dra $pool.needs.pci }}
  {{/* The SR-IOV device plugin's sockets are there too. */}}
  {{- $mounts = append $mounts (dict "path" (print $host.kubeletRoot "/plugins_registry") "type" "Directory" "how" ($dra | ternary dict (dict "readOnly" true))) }}
{{- end }}
{{- if include "hardpoint.servesNitro" $pool }}
  {{/* The agent keeps a profile for enclave pods here. It cannot reach the node's other profiles. */}}
  {{- $mounts = append $mounts (dict "path" (print $host.kubeletRoot "/seccomp/hardpoint") "type" "DirectoryOrCreate") }}
{{- end }}
{{- if $pool.needs.multus }}
  {{- $info := "/var/run/k8s.cni.cncf.io/devinfo/dp" }}
  {{- $mounts = append $mounts (dict "path" (print $host.root $info) "type" "DirectoryOrCreate" "at" (print "/host" $info)) }}
{{- end }}
{{- if or $dra $pool.needs.cdi }}
  {{- $mounts = append $mounts (dict "path" $host.cdiDir "type" "DirectoryOrCreate") }}
{{- end }}
{{- if $pool.needs.runtime }}
  {{/*
  This is the socket's directory, because a runtime that restarts makes a new socket. The pod must start
  whatever the path, so the directory may be absent, need not be a shared mount, and covers nothing of the image.
  */}}
  {{- $directory := dir $host.criSocket }}
  {{- $mounts = append $mounts (dict "path" $directory "type" "DirectoryOrCreate" "at" (print "/runtime" $directory) "how" $readOnly) }}
{{- end }}
{{- if $pool.needs.moving }}
  {{- $mounts = append $mounts (dict "path" $host.netnsDir "type" "DirectoryOrCreate" "how" (merge (dict "readOnly" true) $follow)) }}
  {{/* A move resets a port's sysctls, and a container's own /proc/sys is read-only. */}}
  {{- $mounts = append $mounts (dict "path" "/proc/sys/net" "type" "Directory" "at" "/writable/proc/sys/net") }}
{{- end }}
{{- if $pool.needs.nri }}
  {{/* It is absent while NRI is off, and the agent has to start in order to say so. */}}
  {{- $mounts = append $mounts (dict "path" (dir $host.nriSocket) "type" "DirectoryOrCreate" "how" (dict "readOnly" true)) }}
{{- end }}
{{- if $pool.needs.ipam }}
  {{/* With a wrong path the agent still starts, serves the rest, and says which plugin it lacks. */}}
  {{- $mounts = append $mounts (dict "path" $host.cniBinDir "type" "DirectoryOrCreate" "how" (dict "readOnly" true)) }}
  {{- range $host.ipamPaths }}
    {{- $mounts = append $mounts (dict "path" . "type" "DirectoryOrCreate") }}
  {{- end }}
{{- end }}

{{- $result := list }}
{{- range $mounts }}
  {{- $at := .at | default .path | clean }}
  {{- $name := printf "%s-%s" (regexReplaceAll "[^a-z0-9]+" (base $at | lower) "-" | trunc 40) (sha256sum $at | trunc 6) | trimPrefix "-" | trimPrefix "-" }}
  {{- $volume := dict "name" $name "hostPath" (dict "path" (clean .path) "type" .type) }}
  {{- $result = append $result (dict "volume" $volume "mount" (merge (dict "name" $name "mountPath" $at) (.how | default dict))) }}
{{- end }}
{{- toJson $result }}
{{- end }}
