# One enclave, for as long as the pod runs. The image has nitro-cli and /hello.eif: see docs/enclaves.md.
apiVersion: apps/v1
kind: Deployment
metadata: {name: hello-enclave}
spec:
  strategy: {type: Recreate} # a second pod would wait for the first one's CPUs
  selector: {matchLabels: {app: hello-enclave}}
  template:
    metadata: {labels: {app: hello-enclave}}
    spec:
      containers:
        - name: app
          image: registry.example.com/hello-enclave:1
          command:
            - sh
            - -ec
            - |
              mkdir -p /run/nitro_enclaves /var/log/nitro_enclaves
              nitro-cli run-enclave --eif-path /hello.eif --memory 1024 \
                --cpu-count "$NITRO_ENCLAVES_CPUS" --enclave-cid "$NITRO_ENCLAVES_CID"
              trap exit TERM
              while nitro-cli describe-enclaves | grep -q RUNNING; do sleep 5; done
          resources:
            limits:
              aws.ec2.nitro/nitro_enclaves: 1
              aws.ec2.nitro/nitro_enclaves_cpus: 2
              hugepages-1Gi: 1Gi
              memory: 512Mi
