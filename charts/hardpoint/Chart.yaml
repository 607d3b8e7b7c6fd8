apiVersion: v2
name: hardpoint
description: "Gives Kubernetes pods a node's special hardware: Nitro Enclaves, SGX, Onload and any device file"
type: application
version: 0.3.0
appVersion: 0.3.0
# The first with admission policies, and with the node's name in a pod's token.
kubeVersion: ">=1.30.0-0"
