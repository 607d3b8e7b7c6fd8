# Takes a whole port, which is up and has this address before the first command runs.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: onload-exclusive
spec:
  strategy: {type: Recreate} # a new pod would wait for the old one's hardware
  selector:
    matchLabels: {app: onload-exclusive}
  template:
    metadata:
      labels: {app: onload-exclusive}
      annotations:
        sfc-nic-ip: 192.0.2.1/24
    spec:
      containers:
        - name: app
          image: busybox:1.37
          command: [sh, -c, "ping -c 1 -I 192.0.2.1 192.0.2.254 && exec sleep 86400"]
          resources:
            limits:
              solarflare/smartNIC: 1
