# Multus tells the host-device plugin which port the pod was given, and that plugin moves it in as net1.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: solarflare
  annotations:
    k8s.v1.cni.cncf.io/resourceName: solarflare/smartNIC
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "name": "solarflare",
      "type": "host-device",
      "ipam": {"type": "host-local", "subnet": "192.0.2.0/24"}
    }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: onload-multus
spec:
  strategy: {type: Recreate} # a new pod would wait for the old one's hardware
  selector:
    matchLabels: {app: onload-multus}
  template:
    metadata:
      labels: {app: onload-multus}
      annotations:
        k8s.v1.cni.cncf.io/networks: solarflare
    spec:
      containers:
        - name: app
          image: busybox:1.37
          command: [sleep, "86400"]
          resources:
            limits:
              solarflare/smartNIC: 1
