# Denies all hardware to a namespace unless its quota names it, through both APIs: docs/security.md.
# A ResourceQuota alone allows whatever it does not name.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: hardware-needs-quota
spec:
  paramKind: {apiVersion: v1, kind: ResourceQuota}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceclaims], operations: [CREATE]}
  variables:
    - name: spec
      expression: dyn(object).spec
    # For each container and each request of a claim, the keys that a quota has for what it asks for.
    - name: by_limits
      expression: |-
        (variables.spec.?containers.orValue([]) + variables.spec.?initContainers.orValue([])).map(container,
          container.?resources.?limits.orValue({}).filter(name, name.contains("/")).map(name, "requests." + name))
    - name: by_claim
      expression: |-
        variables.spec.?devices.?requests.orValue([]).map(asked,
          (has(asked.exactly) ? [asked.exactly] : asked.firstAvailable).map(option,
            option.deviceClassName + ".deviceclass.resource.k8s.io/devices"))
    - name: allowed
      expression: "params == null ? {} : dyn(params).spec.?hard.orValue({})"
    - name: refused
      expression: |-
        (variables.by_limits + variables.by_claim)
          .map(keys, keys.filter(key, !(key in variables.allowed))).filter(keys, size(keys) > 0)
  validations:
    - expression: size(variables.refused) == 0
      messageExpression: "'this namespace has no quota for ' + string(variables.refused[0][0])"
      reason: Forbidden
---
# A namespace with the label gets what its ResourceQuota `hardware` names. Without that quota, it gets no pod.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: hardware-by-quota
spec:
  policyName: hardware-needs-quota
  validationActions: [Deny]
  paramRef: {name: hardware, parameterNotFoundAction: Deny}
  matchResources:
    namespaceSelector:
      matchExpressions:
        - {key: hardpoint/quota, operator: Exists}
---
# Every other namespace, but kube-system, gets none.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: no-hardware
spec:
  policyName: hardware-needs-quota
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchExpressions:
        - {key: hardpoint/quota, operator: DoesNotExist}
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}
