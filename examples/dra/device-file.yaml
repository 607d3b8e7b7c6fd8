# /dev/fuse, from the entry `fuse` in agent-config.yaml.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: device-file
spec:
  spec:
    devices:
      requests:
        - name: fuse
          exactly:
            deviceClassName: fuse.devic.es
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: device-file
spec:
  selector:
    matchLabels: {app: device-file}
  template:
    metadata:
      labels: {app: device-file}
    spec:
      resourceClaims:
        - name: hardware
          resourceClaimTemplateName: device-file
      containers:
        - name: app
          image: busybox:1.37
          command: [sh, -c, "trap exit TERM; sleep 2147483647 & wait"]
          resources:
            claims:
              - name: hardware
