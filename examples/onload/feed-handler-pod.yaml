apiVersion: apps/v1
kind: Deployment
metadata:
  name: feed-handler
spec:
  strategy: {type: Recreate} # a new pod would wait for the old one's hardware
  selector:
    matchLabels: {app: feed-handler}
  template:
    metadata:
      labels: {app: feed-handler}
      annotations:
        sfc-nic-ip: orders=198.51.100.7/24 # the address that the exchange knows
    spec:
      containers:
        - name: app
          image: registry.example.com/feed-handler:1
          # Through DRA, the kubelet does not know these variables, so a shell reads them.
          command: [sh, -c]
          args:
            - exec onload /feed-handler --feed="$NETDEVICE_SOLARFLARE_FEED"
              --orders="$NETDEVICE_SOLARFLARE_ORDERS" --clock="$PTPDEVICE_SOLARFLARE_FEED"
          resources:
            limits: # with no requests, these are the requests too: the pod is Guaranteed
              solarflare/feed: 1
              solarflare/orders: 1
              cpu: 4
              memory: 2Gi
              hugepages-2Mi: 1Gi
          volumeMounts:
            - {name: hugepages, mountPath: /dev/hugepages}
      volumes:
        - {name: hugepages, emptyDir: {medium: HugePages}}
