# Claims a feed port with its network, and a second port on the same PCIe root.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: ports
spec:
  spec:
    devices:
      requests:
        - name: feed
          exactly: {deviceClassName: feed.solarflare}
        - name: orders
          exactly: {deviceClassName: onload-port.dra.hardpoint}
      constraints:
        - matchAttribute: resource.kubernetes.io/pcieRoot
      config:
        - requests: [feed]
          opaque:
            driver: dra.hardpoint
            parameters:
              apiVersion: dra.hardpoint/v1
              kind: PortConfig
              name: feed0
              addresses: [192.0.2.7/24]
              routes: [{dst: 239.0.0.0/8}, {dst: 10.9.0.0/16, gw: 192.0.2.254}]
        - requests: [orders]
          opaque:
            driver: dra.hardpoint
            parameters:
              apiVersion: dra.hardpoint/v1
              kind: PortConfig
              name: orders0
              addresses: [198.51.100.7/24]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: onload-dra
spec:
  strategy: {type: Recreate} # a new pod would wait for the old one's hardware
  selector:
    matchLabels: {app: onload-dra}
  template:
    metadata:
      labels: {app: onload-dra}
    spec:
      resourceClaims:
        - name: ports
          resourceClaimTemplateName: ports
      containers:
        - name: app
          image: busybox:1.37
          command: [sh, -c, "ping -c 1 10.9.0.1 && exec sleep 86400"]
          resources:
            claims:
              - name: ports
