# The registration and the roles that `hardpoint webhook` needs outside the chart: see docs/enclaves.md#the-sgx-webhook.
# Its Secret should exist, and may be empty. To let the webhook create it, add `create` on `secrets`,
# which Kubernetes cannot limit by name. With --cert-dir it needs neither role.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: hardpoint}
webhooks:
  - name: sgx.mutator.webhooks.intel.com
    clientConfig:
      service: {namespace: hardpoint, name: hardpoint-webhook, path: /mutate--v1-pod}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    admissionReviewVersions: [v1]
    sideEffects: None
    reinvocationPolicy: IfNeeded
    failurePolicy: Fail
    timeoutSeconds: 10
    matchConditions:
      - name: names-an-sgx-resource
        expression: >-
          (object.spec.containers + (has(object.spec.initContainers) ? object.spec.initContainers : []))
          .exists(c, has(c.resources) && (
          (has(c.resources.limits) && c.resources.limits.exists(k, k.startsWith('sgx.intel.com/'))) ||
          (has(c.resources.requests) && c.resources.requests.exists(k, k.startsWith('sgx.intel.com/')))))
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: hardpoint-webhook, namespace: hardpoint}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [hardpoint-webhook-tls]
    verbs: [get, list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: hardpoint-webhook}
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [hardpoint]
    verbs: [get, list, watch, patch]
