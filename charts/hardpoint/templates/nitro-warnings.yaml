{{- if and .Values.policy.enabled .Values.policy.nitroWarnings }}
{{- $slot := "aws.ec2.nitro/nitro_enclaves" }}
{{- $cpus := print $slot "_cpus" }}
{{- $advertisesCpus := false }}
{{- range include "hardpoint.pools" . | fromJsonArray }}
  {{- if include "hardpoint.advertisesNitroCpus" . }}{{ $advertisesCpus = true }}{{ end }}
{{- end -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "hardpoint.clusterMetadata" (list . "policy" "hardpoint-nitro") }}
spec:
  policyName: hardpoint-nitro
  validationActions: [Warn]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "hardpoint.clusterMetadata" (list . "policy" "hardpoint-nitro") }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    # The defaults, written out so that the stored object equals this one.
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      # Nothing in these that is checked here can be changed later.
      - {apiGroups: ["", batch], apiVersions: [v1], resources: [pods, jobs], operations: [CREATE], scope: "*"}
      {{- if include "hardpoint.hasDra" . }}
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        resources: [resourceclaims, resourceclaimtemplates]
        operations: [CREATE]
        scope: "*"
      {{- end }}
      - apiGroups: ["", apps, batch]
        apiVersions: [v1]
        resources: [podtemplates, replicationcontrollers, deployments, replicasets, statefulsets, daemonsets, cronjobs]
        operations: [CREATE, UPDATE]
        scope: "*"
  variables:
    - name: spec
      expression: >-
        request.kind.kind in ["Pod", "ResourceClaim"] ? dyn(object).spec :
        request.kind.kind == "ResourceClaimTemplate" ? dyn(object).spec.spec :
        request.kind.kind == "PodTemplate" ? dyn(object).template.spec :
        request.kind.kind == "CronJob" ? dyn(object).spec.jobTemplate.spec.template.spec :
        dyn(object).spec.template.spec
    {{- /* The API server has put each quantity in its canonical form by now, so 0 has one spelling. */}}
    - name: containers
      expression: >-
        (variables.spec.?initContainers.orValue([]) + variables.spec.?containers.orValue([])).filter(c,
          c.?resources.?limits[?"{{ $slot }}"].orValue("0") != "0" ||
          c.?resources.?limits[?"{{ $cpus }}"].orValue("0") != "0")
    - name: withSlot
      expression: variables.containers.filter(c, c.resources.limits[?"{{ $slot }}"].orValue("0") != "0")
    - name: withoutPages
      expression: >-
        variables.withSlot.filter(c,
          ![c.resources.limits, variables.spec.?resources.?limits.orValue({})].exists(limits,
            limits.exists(name, name.startsWith("hugepages-") && limits[name] != "0"))).map(c, string(c.name))
    - name: withFewPages
      expression: >-
        variables.withSlot.filter(c, !(string(c.name) in variables.withoutPages) &&
          ![c.resources.limits, variables.spec.?resources.?limits.orValue({})].exists(limits,
            limits.exists(name, name.startsWith("hugepages-") &&
              !quantity(string(limits[name])).isLessThan(quantity("64Mi"))))).map(c, string(c.name))
    {{- /* The runtime applies no profile to a privileged container. */}}
    - name: withoutVsock
      expression: >-
        variables.withSlot.filter(c, !c.?securityContext.?privileged.orValue(false) &&
          c.?securityContext.?seccompProfile.?type.orValue(
            variables.spec.?securityContext.?seccompProfile.?type.orValue("")) == "RuntimeDefault").map(c, string(c.name))
    {{- if $advertisesCpus }}
    - name: withoutCpus
      expression: >-
        variables.withSlot.filter(c,
          c.resources.limits[?"{{ $cpus }}"].orValue("0") == "0" && !has(c.resources.claims)).map(c, string(c.name))
    {{- end }}
    {{- /* A claim may bring the slot, and a policy cannot look claims up. */}}
    - name: withoutSlot
      expression: >-
        variables.containers.filter(c,
          c.resources.limits[?"{{ $slot }}"].orValue("0") == "0" && !has(c.resources.claims)).map(c, string(c.name))
    - name: odd
      expression: >-
        variables.containers.filter(c,
          string(c.resources.limits[?"{{ $cpus }}"].orValue("0")).matches("[13579]$")).map(c, string(c.name))
    - name: oddRequests
      expression: >-
        variables.spec.?devices.?requests.orValue([]).filter(r,
          r.?exactly.?deviceClassName.orValue("") == "nitro-enclaves-cpus.dra.hardpoint" &&
          r.exactly.?count.orValue(0) % 2 == 1).map(r, string(r.name))
  validations:
    - expression: size(variables.withoutPages) == 0
      messageExpression: >-
        "container " + variables.withoutPages[0] + " has an enclave slot but no huge pages, so nitro-cli fails with E35: add hugepages-1Gi or hugepages-2Mi to its limits"
    - expression: size(variables.withFewPages) == 0
      messageExpression: >-
        "container " + variables.withFewPages[0] + " has too few huge pages: an enclave needs 64Mi, and four times its image"
    - expression: size(variables.withoutVsock) == 0
      messageExpression: >-
        "container " + variables.withoutVsock[0] + " has the seccomp profile RuntimeDefault, which blocks the vsock that nitro-cli needs: set seccompProfile: {type: Localhost, localhostProfile: hardpoint/nitro-enclaves.json}"
    {{- if $advertisesCpus }}
    - expression: size(variables.withoutCpus) == 0
      messageExpression: >-
        "container " + variables.withoutCpus[0] + " has an enclave slot but no enclave CPUs, so other pods may be promised the cores that it takes: add {{ $cpus }}: 2, or as many as its enclave has"
    {{- end }}
    - expression: size(variables.withoutSlot) == 0
      messageExpression: >-
        "container " + variables.withoutSlot[0] + " has enclave CPUs but no slot, which is what brings /dev/nitro_enclaves: add {{ $slot }}: 1 to its limits"
    {{- /* Graviton has one CPU to a core. */}}
    - expression: size(variables.odd) == 0 || variables.spec.?nodeSelector[?"kubernetes.io/arch"].orValue("") == "arm64"
      messageExpression: >-
        "container " + variables.odd[0] + " asks for an odd number of enclave CPUs, but an enclave takes whole cores, which on most nodes have 2 CPUs"
    - expression: size(variables.oddRequests) == 0
      messageExpression: >-
        "request " + variables.oddRequests[0] + " asks for an odd number of enclave CPUs, but an enclave takes whole cores, which on most nodes have 2 CPUs"
{{- end }}
