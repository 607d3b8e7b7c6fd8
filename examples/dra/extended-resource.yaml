# A pod written for the device plugin. With the gate DRAExtendedResource, the scheduler makes its claim.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: extended-resource
spec:
  selector:
    matchLabels: {app: extended-resource}
  template:
    metadata:
      labels: {app: extended-resource}
    spec:
      containers:
        - name: app
          image: busybox:1.37
          command: [sh, -c, "trap exit TERM; sleep 2147483647 & wait"]
          resources:
            limits:
              aws.ec2.nitro/nitro_enclaves: 1
