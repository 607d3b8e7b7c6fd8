# Shares the node's Onload. Traffic is accelerated only on a macvlan or ipvlan child of a Solarflare port:
# name its NetworkAttachmentDefinition in the annotation k8s.v1.cni.cncf.io/networks.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: onload-shared
spec:
  selector:
    matchLabels: {app: onload-shared}
  template:
    metadata:
      labels: {app: onload-shared}
    spec:
      containers:
        - name: app
          image: debian:12-slim  # libonload.so needs glibc
          command: [sh, -c, "env | grep -e ^LD_PRELOAD -e ^EF_; exec sleep 86400"]
          resources:
            limits:
              amd.com/onload: 1
