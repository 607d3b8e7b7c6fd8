# The EPC limit is all that an enclave needs. The webhook adds /dev/sgx_enclave.
# It is within Pod Security's restricted level. The agent needs `sgx: {owner: container}`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sgx-enclave
spec:
  selector:
    matchLabels: {app: sgx-enclave}
  template:
    metadata:
      labels: {app: sgx-enclave}
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: app
          image: busybox
          command: [sh, -c, "ls -l /dev/sgx_enclave && exec sleep 2147483647"]
          resources:
            limits:
              sgx.intel.com/epc: 10Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
