# Written for Azure's plugin. It runs as it is, once the chart's webhook.epcAliases has that name.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sgx-azure
spec:
  selector:
    matchLabels: {app: sgx-azure}
  template:
    metadata:
      labels: {app: sgx-azure}
    spec:
      containers:
        - name: app
          image: busybox
          command: [sh, -c, "ls -l /dev/sgx_enclave && exec sleep 2147483647"]
          resources:
            limits:
              kubernetes.azure.com/sgx_epc_mem_in_MiB: 10
