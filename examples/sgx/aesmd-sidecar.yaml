# The pod has its own aesmd, and shares /var/run/aesmd with it in memory: no hostPath is needed.
# Replace both images and commands with your own.
# It is within Pod Security's restricted level. The agent needs `sgx: {owner: container}`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sgx-aesmd-sidecar
spec:
  selector:
    matchLabels: {app: sgx-aesmd-sidecar}
  template:
    metadata:
      labels: {app: sgx-aesmd-sidecar}
      annotations:
        sgx.intel.com/quote-provider: aesmd
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: aesmd # the name matters
          restartPolicy: Always
          image: busybox
          command: [sleep, "2147483647"]
          resources:
            limits:
              sgx.intel.com/epc: 1Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      containers:
        - name: app
          image: busybox
          command: [sh, -c, "ls -ld /dev/sgx_enclave /var/run/aesmd && exec sleep 2147483647"]
          resources:
            limits:
              sgx.intel.com/epc: 10Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
