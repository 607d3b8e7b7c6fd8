# One enclave for each pod, within Pod Security's restricted level. The image has nitro-cli and /hello.eif.
# The agent needs `nitro: {advertiseCpus: true, owner: container}`: see docs/enclaves.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hello-enclave
spec:
  replicas: 1
  strategy: {type: Recreate} # a new pod may need the old one's core
  selector:
    matchLabels: {app: hello-enclave}
  template:
    metadata:
      labels: {app: hello-enclave}
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: Localhost, localhostProfile: hardpoint/nitro-enclaves.json}
      containers:
        - name: app
          image: registry.example.com/hello-enclave:1
          command:
            - sh
            - -ec
            - |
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
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: sockets, mountPath: /run/nitro_enclaves}
            - {name: logs, mountPath: /var/log/nitro_enclaves}
      volumes:
        - {name: sockets, emptyDir: {}}
        - {name: logs, emptyDir: {}}
