# One aesmd on each node makes quotes for every client there, through the host's /var/run/aesmd.
# Only aesmd gets /dev/sgx_provision. Replace both images and commands with your own.
# Pod Security's baseline and restricted levels forbid that hostPath: use aesmd-sidecar.yaml there.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: aesmd
spec:
  selector:
    matchLabels: {app: aesmd}
  template:
    metadata:
      labels: {app: aesmd}
      annotations:
        sgx.intel.com/quote-provider: aesmd
    spec:
      nodeSelector:
        sgx.intel.com/capable: "true"
      containers:
        - name: aesmd # the name matters
          image: busybox
          command: [sleep, "2147483647"]
          resources:
            limits:
              sgx.intel.com/epc: 1Mi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sgx-aesmd-client
spec:
  selector:
    matchLabels: {app: sgx-aesmd-client}
  template:
    metadata:
      labels: {app: sgx-aesmd-client}
      annotations:
        sgx.intel.com/quote-provider: aesmd
    spec:
      containers:
        - name: app
          image: busybox
          command: [sh, -c, "ls -ld /dev/sgx_enclave /var/run/aesmd && exec sleep 2147483647"]
          resources:
            limits:
              sgx.intel.com/epc: 10Mi
