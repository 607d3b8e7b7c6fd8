# Shared Onload, on a node whose ports run at 25 Gbit/s or more.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: onload
spec:
  spec:
    devices:
      requests:
        - name: onload
          exactly:
            deviceClassName: onload.dra.hardpoint
            selectors:
              - cel:
                  expression: >-
                    has(device.attributes["dra.hardpoint"].linkSpeedMbps) &&
                    device.attributes["dra.hardpoint"].linkSpeedMbps >= 25000
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: onload
spec:
  selector:
    matchLabels: {app: onload}
  template:
    metadata:
      labels: {app: onload}
    spec:
      resourceClaims:
        - name: hardware
          resourceClaimTemplateName: onload
      containers:
        - name: app
          image: busybox:1.37
          command: [sh, -c, "trap exit TERM; sleep 2147483647 & wait"]
          resources:
            claims:
              - name: hardware
