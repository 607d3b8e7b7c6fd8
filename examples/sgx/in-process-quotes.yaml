# The container that the annotation names makes its own quotes, so it also gets /dev/sgx_provision.
# It is within Pod Security's restricted level. The agent needs `sgx: {owner: container}`.
apiVersion: v1
kind: Pod
metadata:
  name: sgx-in-process-quotes
  annotations:
    sgx.intel.com/quote-provider: app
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
      command: [ls, -l, /dev/sgx_enclave, /dev/sgx_provision]
      resources:
        limits:
          sgx.intel.com/epc: 10Mi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
