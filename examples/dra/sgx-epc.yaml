# /dev/sgx_enclave with 64Mi of the node's EPC. Needs sgx.epcCapacity and the gate DRAConsumableCapacity.
# Never set `count` above 1 on this class: on Kubernetes 1.34.3 that crashes kube-scheduler.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: sgx-epc
spec:
  spec:
    devices:
      requests:
        - name: enclave
          exactly:
            deviceClassName: sgx-epc.dra.hardpoint
            capacity:
              requests:
                epc: 64Mi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sgx-epc
spec:
  selector:
    matchLabels: {app: sgx-epc}
  template:
    metadata:
      labels: {app: sgx-epc}
    spec:
      resourceClaims:
        - name: hardware
          resourceClaimTemplateName: sgx-epc
      containers:
        - name: app
          image: busybox:1.37
          command: [sh, -c, "trap exit TERM; sleep 2147483647 & wait"]
          resources:
            claims:
              - name: hardware
