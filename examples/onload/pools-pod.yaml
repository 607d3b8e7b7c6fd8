# A port from each of two pools. Within a container, addresses go by resource name: orders, then smartNIC.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: onload-pools
spec:
  strategy: {type: Recreate} # a new pod would wait for the old one's hardware
  selector:
    matchLabels: {app: onload-pools}
  template:
    metadata:
      labels: {app: onload-pools}
      annotations:
        sfc-nic-ip: 2001:db8:b::1/64, 192.0.2.1/24
    spec:
      containers:
        - name: app
          image: busybox:1.37
          command:
            - sh
            - -ec
            - |
              ping -c 1 -I "$NETDEVICE_SOLARFLARE_ORDERS" 2001:db8:b::fe
              ping -c 1 -I "$NETDEVICE_SOLARFLARE_SMARTNIC" 192.0.2.254
              exec sleep 86400
          resources:
            limits:
              solarflare/smartNIC: 1
              solarflare/orders: 1
