# /dev/sgx_enclave, and /dev/sgx_provision for in-process quotes.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: sgx
spec:
  spec:
    devices:
      requests:
        - name: enclave
          exactly:
            deviceClassName: sgx-enclave.dra.hardpoint
        - name: provision
          exactly:
            deviceClassName: sgx-provision.dra.hardpoint
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sgx
spec:
  selector:
    matchLabels: {app: sgx}
  template:
    metadata:
      labels: {app: sgx}
    spec:
      resourceClaims:
        - name: hardware
          resourceClaimTemplateName: sgx
      containers:
        - name: app
          image: busybox:1.37
          command: [sh, -c, "trap exit TERM; sleep 2147483647 & wait"]
          resources:
            claims:
              - name: hardware
