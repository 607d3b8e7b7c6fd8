{{/* What the entries of `pci` need between them, as JSON. Takes a folded config. */}}
{{- define "hardpoint.pciNeeds" -}}
{{- $config := . }}
{{- $needs := dict "any" false "network" false "multus" false "moving" false "vf" false "announcing" false "claimedPorts" false }}
{{- range $config.pci }}
  {{- if not (has (dig "enabled" true . | toString) (list "false" "no" "off" "0")) }}
    {{- $dra := eq (.api | default $config.api | toString) "dra" }}
    {{- $network := ne (toString .devicetype) "accelerator" }}
    {{- $moving := has (toString .mode) (list "exclusive" "macvlan" "ipvlan") }}
    {{- $vf := not (kindIs "invalid" .vf) }}
    {{- $own := dict "any" true "network" $network "multus" (and $network (not $moving) (not $dra))
      "moving" $moving "vf" $vf "announcing" (and $moving (hasKey . "network")) "claimedPorts" (and (or $moving $vf) $dra) }}
    {{- range $key, $needed := $own }}{{ $_ := set $needs $key (or $needed (get $needs $key)) }}{{ end }}
  {{- end }}
{{- end }}
{{- toJson $needs }}
{{- end }}
