# The container that the annotation names makes its own quotes, so it also gets /dev/sgx_provision.
# It is within Pod Security's restricted level. The agent needs `sgx: {owner: container}`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sgx-in-process-quotes
spec:
  selector:
    matchLabels: {app: sgx-in-process-quotes}
  template:
    metadata:
      labels: {app: sgx-in-process-quotes}
      annotations:
        sgx.intel.com/quote-provider: app
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: app
          image: busybox
          command: [sh, -c, "ls -l /dev/sgx_enclave /dev/sgx_provision && exec sleep 2147483647"]
          resources:
            limits:
              sgx.intel.com/epc: 10Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
