# The EPC limit is all that an enclave needs. The webhook adds /dev/sgx_enclave.
# It is within Pod Security's restricted level. The agent needs `sgx: {owner: container}`.
apiVersion: v1
kind: Pod
metadata:
  name: sgx-enclave
spec:
  restartPolicy: Never
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: app
      image: busybox
      command: [ls, -l, /dev/sgx_enclave]
      resources:
        limits:
          sgx.intel.com/epc: 10Mi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
