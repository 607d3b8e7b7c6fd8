# One particular stick, as /dev/stick, from the entry `stick` in agent-config.yaml.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: usb-by-serial
spec:
  spec:
    devices:
      requests:
        - name: stick
          exactly:
            deviceClassName: stick.devic.es
            selectors:
              - cel:
                  expression: >-
                    has(device.attributes["dra.hardpoint"].usbSerial) &&
                    device.attributes["dra.hardpoint"].usbSerial == "A50285BI"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: usb-by-serial
spec:
  strategy: {type: Recreate} # a new pod would wait for the old one's hardware
  selector:
    matchLabels: {app: usb-by-serial}
  template:
    metadata:
      labels: {app: usb-by-serial}
    spec:
      resourceClaims:
        - name: hardware
          resourceClaimTemplateName: usb-by-serial
      containers:
        - name: app
          image: busybox:1.37
          command: [sh, -c, "trap exit TERM; sleep 2147483647 & wait"]
          resources:
            claims:
              - name: hardware
