# hardpoint's config for dra-pod.yaml.
onload:
  mode: exclusive
  api: dra
  pools:
    - name: feed
      ports: [ens1f0]
      claimsMaySet: [name, addresses, routes] # even where its DeviceClass has set them
