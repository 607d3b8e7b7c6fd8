# One of the node's enclave slots. A real enclave also needs huge pages: see docs/enclaves.md.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: nitro
spec:
  spec:
    devices:
      requests:
        - name: slot
          exactly:
            deviceClassName: nitro-enclaves.dra.hardpoint
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nitro
spec:
  selector:
    matchLabels: {app: nitro}
  template:
    metadata:
      labels: {app: nitro}
    spec:
      resourceClaims:
        - name: hardware
          resourceClaimTemplateName: nitro
      containers:
        - name: app
          image: busybox:1.37
          command: [sh, -c, "trap exit TERM; sleep 2147483647 & wait"]
          resources:
            claims:
              - name: hardware
