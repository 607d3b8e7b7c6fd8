{{/*
Every pool's settings, inherited ones included, as a JSON list. Added to each: name, objectName,
nodeTerms, what its config needs of the host and the API server (needs), and its ServiceAccount (account).
*/}}
{{- define "hardpoint.pools" -}}
{{- $inherited := omit .Values.agent "enabled" "nodeSelector" | merge (dict "config" (.Values.config | default dict) "image" .Values.image) }}
{{- $written := list }}
{{- range $name, $pool := .Values.pools }}
  {{- $written = append $written (merge (dict "name" $name "objectName" (printf "hardpoint-agent-%s" $name)) $pool) }}
{{- end }}
{{- $written = append $written (dict "name" "default" "objectName" "hardpoint-agent" "enabled" .Values.agent.enabled "nodeSelector" (.Values.agent.nodeSelector | default dict)) }}

{{- $pools := list }}
{{- $taken := list }}
{{- range $written }}
  {{- if dig "enabled" true . }}
    {{- $pool := mergeOverwrite (deepCopy $inherited) . }}
    {{- $_ := set $pool "nodeTerms" (include "hardpoint.nodeTerms" (list $pool $taken) | fromJsonArray) }}
    {{- $_ = set $pool "needs" (include "hardpoint.needs" $pool | fromJson) }}
    {{- $_ = set $pool "account" (prepend $pool.needs.rights "hardpoint-agent" | join "-") }}
    {{- include "hardpoint.checkPool" (list $ $pool) }}
    {{- $pools = append $pools $pool }}
  {{- end }}
  {{- $taken = append $taken . }}
{{- end }}
{{- toJson $pools }}
{{- end }}

{{/*
Keeps a pool off the nodes of earlier pools, so that no node gets two agents. A node is outside a
selector if any one label differs, so there is a term for each choice of one label from each.
Takes (list POOL EARLIER).
*/}}
{{- define "hardpoint.nodeTerms" -}}
{{- $pool := first . }}
{{- $linux := dict "key" "kubernetes.io/os" "operator" "In" "values" (list "linux") }}
{{- $terms := list (prepend ($pool.nodeRequirements | default list) $linux) }}
{{- range $other := last . }}
  {{- $apart := false }}
  {{- $ways := list }}
  {{- range $key, $value := $other.nodeSelector }}
    {{- if not (hasKey $pool.nodeSelector $key) }}
      {{- $ways = append $ways (dict "key" $key "operator" "NotIn" "values" (list $value)) }}
    {{- else if ne (get $pool.nodeSelector $key) $value }}
      {{- $apart = true }}
    {{- end }}
  {{- end }}
  {{- if not (or $apart $ways) }}
    {{- fail (printf "pool %s would get no node: pool %s comes first and selects them all; rename one, or narrow the selector of %s" $pool.name $other.name $other.name) }}
  {{- else if not $apart }}
    {{- $longer := list }}
    {{- range $term := $terms }}
      {{- $met := false }}
      {{- range $ways }}{{ $met = or $met (has . $term) }}{{ end }}
      {{- if $met }}
        {{- $longer = append $longer $term }}
      {{- else }}
        {{- range $ways }}{{ $longer = append $longer (append $term .) }}{{ end }}
      {{- end }}
    {{- end }}
    {{- if gt (len $longer) 256 }}
      {{- fail (printf "keeping pool %s off the other pools' nodes takes more than 256 affinity terms; select each pool by one label" $pool.name) }}
    {{- end }}
    {{- $terms = $longer }}
  {{- end }}
{{- end }}
{{- toJson $terms }}
{{- end }}

{{/* The agent ignores letter case, '-' and '_' in keys, so look at the config as it does. */}}
{{- define "hardpoint.foldedConfig" -}}
{{ toJson .config | lower | replace "-" "" | replace "_" "" | replace " " "" }}
{{- end }}

{{- define "hardpoint.needs" -}}
{{- $text := include "hardpoint.foldedConfig" . }}
{{- $config := fromJson $text }}
{{- $onload := $config.onload | default dict }}
{{- $no := list "false" "no" "off" "0" }}
{{- $mode := has (dig "enabled" true $onload | toString) $no | ternary "" ($onload.mode | default "shared") }}
{{- $dra := contains "\"api\":\"dra\"" $text }}
{{- $attaches := has $mode (list "exclusive" "macvlan" "ipvlan") }}
{{- $onloadClaims := and $attaches (eq ($onload.api | default $config.api | toString) "dra") (not .observe) }}
{{- $pci := include "hardpoint.pciNeeds" $config | fromJson }}
{{- $entering := or $attaches $pci.moving }}
{{- $moving := and (or $entering $pci.vf) (not .observe) }}
{{- $nri := or $onloadClaims (and $pci.claimedPorts (not .observe)) }}
{{- $dcap := not (has (($config.sgx | default dict).dcapinfraresources | default false | toString) $no) }}
{{- $rights := and $nri (not .cleanup) | ternary (list "ports") list }}
{{- if not (or .observe .cleanup) }}
  {{- if contains "\"recovery\":\"replace\"" $text }}
    {{- $rights = append $rights "replace" }}
  {{- else if contains "\"recovery\":\"restart\"" $text }}
    {{- $rights = append $rights "restart" }}
  {{- end }}
{{- end }}
{{- $canMove := or $pci.any (not (empty (include "hardpoint.filesCanMove" $config))) }}
{{- $wantsRuntime := or $moving (has "restart" $rights) (has "replace" $rights) (and $canMove (not (or .observe .cleanup))) }}
{{- dict
  "rights" $rights
  "runtime" (and $wantsRuntime (dig "runtimeSocket" true .))
  "onload" (ne $mode "")
  "hostNetwork" (or $attaches (eq $mode "multus") $pci.network)
  "disks" (or $pci.any (and $canMove (contains "\"path\":" $text)))
  "pci" (and $pci.any (not .observe))
  "multus" (and $pci.multus (not .observe))
  "announcing" (or $nri (contains "\"network\":" (toJson $onload)) $pci.announcing)
  "moving" $moving
  "entering" $entering
  "ipam" (and $moving (contains "\"ipam\":{" $text))
  "dra" (and $dra (not .observe))
  "nri" $nri
  "onloadClaims" $onloadClaims
  "sharedQueues" (and (ne $mode "") $dra (not .observe) (not (has ($onload.sharedqueues | default false | toString) $no)))
  "cdi" (and (or $dcap $canMove (contains "owner\":\"container\"" $text) (contains "\"kind\":\"bus\"" $text) (regexMatch "\"(tdx|sev)\"" $text)) (not .observe))
  | toJson }}
{{- end }}

{{/*
Not empty if a `devices` entry has a file that can come to lead to other hardware. The agent then needs the
runtime, to stop a container that has that file. Takes a folded config, which has no '-' or '_'.
*/}}
{{- define "hardpoint.filesCanMove" -}}
{{- $fixedPresets := list "kvm" "tun" "fuse" "vhostnet" "vhostvsock" "tpm" "tdx" "sev" }}
{{- $fixedFiles := "^/dev/(kvm|net/tun|fuse|cuse|vhostnet|vhostvsock|vsock|tpm(rm)?[0-9*]|tdxguest|sevguest|sev|uinput|uhid|ppp|null|zero|u?random|kmsg|nitroenclaves|sgx/?(enclave|provision|vepc))$" }}
{{- range .devices | default .device }}
  {{- $entry := kindIs "string" . | ternary (dict "preset" .) . }}
  {{- if and $entry.preset (not (has $entry.preset $fixedPresets)) }}true{{ end }}
  {{- range prepend ($entry.groups | default list) (dict "usb" $entry.usb "paths" (list $entry)) }}
    {{- if .usb }}true{{ end }}
    {{- range .paths }}
      {{- if and .path (not (regexMatch $fixedFiles (toString .path))) }}true{{ end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/*
The settings of a pool's config that an agent reads only when it starts, or nothing if all are at their defaults.
They go in an annotation of the pod, so that a change replaces the agents and cannot lie in wait for a restart.
*/}}
{{- define "hardpoint.startSettings" -}}
{{- $config := include "hardpoint.foldedConfig" . | fromJson }}
{{- $settings := list }}
{{- range $key, $value := pick $config "rescaninterval" "scantimeout" "kubeconfig" "nodename" "expect" }}
  {{- $settings = append $settings (printf "%s=%v" $key $value) }}
{{- end }}
{{- $api := $config.api | default "deviceplugin" }}
{{- if ne $api "deviceplugin" }}{{ $settings = append $settings (print "api=" $api) }}{{ end }}
{{- range $key, $section := $config }}
  {{- range kindIs "slice" $section | ternary $section (list $section) }}
    {{- if kindIs "map" . }}
      {{- if ne (toString (.api | default $api)) $api }}
        {{- $name := list $key .name .preset | compact | join "." }}
        {{- $settings = append $settings (printf "%s.api=%v" $name .api) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- sortAlpha $settings | join " " }}
{{- end }}

{{/* The agents' ServiceAccounts, as JSON: by name, each one's rights beyond the usual ones. */}}
{{- define "hardpoint.accounts" -}}
{{- $accounts := dict "hardpoint-agent" list }}
{{- range include "hardpoint.pools" . | fromJsonArray }}{{ $_ := set $accounts .account .needs.rights }}{{ end }}
{{- toJson $accounts }}
{{- end }}

{{/* Of an entry of `devices`, in any form. Takes (list ENTRY CONFIG), the second with folded keys. */}}
{{- define "hardpoint.resourceName" -}}
{{- $entry := include "hardpoint.foldedKeys" (kindIs "string" (first .) | ternary (dict "preset" (first .)) (first .)) | fromJson }}
{{- $name := kindIs "invalid" $entry.name | ternary (toString $entry.preset | lower) (toString $entry.name) }}
{{- printf "%s/%s" ($entry.domain | default (last .).domain | default "devic.es" | toString | trim) (trim $name) }}
{{- end }}

{{/* What the schema cannot say. Takes (list $ POOL). */}}
{{- define "hardpoint.checkPool" -}}
{{- $root := first . }}
{{- $pool := last . }}
{{- $config := include "hardpoint.foldedConfig" $pool | fromJson }}
{{- $values := dict
  "hostroot" "host.root" "kubeletroot" "host.kubeletRoot" "plugindirectory" "host.pluginDirectory"
  "statedir" "host.stateDir" "cdidir" "host.cdiDir" "crisocket" "host.criSocket" "cnibindir" "host.cniBinDir" "listen" "agent.hostNetworkPort"
  "nrisocket" "host.nriSocket" "observe" "agent.observe" "startuptaint" "agent.startupTaint.key" }}
{{- range $key, $value := $values }}
  {{- if hasKey $config $key }}
    {{- fail (printf "pool %s: the pod has to match config.%s, so set the value %s in its place" $pool.name $key $value) }}
  {{- end }}
{{- end }}
{{- range $name, $_ := $pool.env }}
  {{- with get $values (trimPrefix "HARDPOINT_" $name | lower | replace "_" "") }}
    {{- fail (printf "pool %s: the pod has to match env.%s, so set the value %s in its place" $pool.name $name .) }}
  {{- end }}
{{- end }}
{{- if not (has (($config.onload | default dict).mode | default "shared") (list "shared" "exclusive" "multus" "macvlan" "ipvlan")) }}
  {{- fail (printf "pool %s: config.onload.mode decides the pod's privileges; write shared, exclusive, multus, macvlan or ipvlan" $pool.name) }}
{{- end }}
{{- if $pool.needs.ipam }}
  {{- range regexFindAll "\"dataDir\":\"[^\"]+" (toJson $pool.config) -1 }}
    {{- $directory := trimPrefix "\"dataDir\":\"" . }}
    {{- $mounted := false }}
    {{- range $root.Values.host.ipamPaths }}{{ $mounted = or $mounted (hasPrefix (print (clean .) "/") (print (clean $directory) "/")) }}{{ end }}
    {{- if not $mounted }}
      {{- fail (printf "pool %s: the IPAM plugin cannot write to its dataDir; add %s to host.ipamPaths" $pool.name $directory) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $names := list }}
{{- $own := include "hardpoint.foldedKeys" $pool.config | fromJson }}
{{- range $own.devices | default $own.device }}
  {{- $name := include "hardpoint.resourceName" (list . $own) }}
  {{- if has $name $names }}{{ fail (printf "pool %s: two entries of config.devices are named %s; rename one" $pool.name $name) }}{{ end }}
  {{- $names = append $names $name }}
{{- end }}
{{- if and $pool.needs.moving (not $pool.needs.runtime) }}
  {{- fail (printf "pool %s: the agent finds the pod for a port through the runtime; set runtimeSocket to true" $pool.name) }}
{{- end }}
{{- if and $pool.observe $pool.cleanup }}
  {{- fail (printf "pool %s: observe writes nothing and cleanup removes things; set only one" $pool.name) }}
{{- end }}
{{- if and $config.expect $pool.startupTaint.expect }}
  {{- fail (printf "pool %s: config.expect and startupTaint.expect say the same thing; keep one" $pool.name) }}
{{- else if and (ne (empty $pool.startupTaint.key) (empty $pool.startupTaint.expect)) (not $config.expect) }}
  {{- fail (printf "pool %s: startupTaint needs both key and expect; for no taint, set config.expect" $pool.name) }}
{{- end }}
{{- if and $pool.needs.dra (not (include "hardpoint.hasDra" $root)) }}
  {{- fail (printf "pool %s: api: dra needs dra.enabled and Kubernetes 1.34 or later (this is %s)" $pool.name $root.Capabilities.KubeVersion.Version) }}
{{- end }}
{{- range concat ($pool.extraHostPaths | default list) ($root.Values.host.onloadPaths | default list) ($root.Values.host.ipamPaths | default list) }}
  {{- if hasPrefix (printf "%s/" (clean . | trimSuffix "/")) (printf "%s/" (clean $root.Values.host.kubeletRoot)) }}
    {{- fail (printf "pool %s: the host path %s holds the kubelet's root, and so every pod's secrets; name a narrower one" $pool.name .) }}
  {{- else if hasPrefix (printf "%s/pods/" (clean $root.Values.host.kubeletRoot)) (printf "%s/" (clean .)) }}
    {{- fail (printf "pool %s: the host path %s holds pods' secrets; name another" $pool.name .) }}
  {{- end }}
{{- end }}
{{- end }}
