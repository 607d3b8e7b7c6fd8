groups:
  - name: hardpoint
    rules:
      - alert: HardpointDown
        expr: up{job="hardpoint"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} on {{ $labels.node }} does not answer."
          runbook_url: docs/operating.md#when-something-else-fails
      - alert: HardpointDeviceUnhealthy
        expr: hardpoint_devices{health="unhealthy"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} of {{ $labels.resource }} on {{ $labels.node }} are unhealthy. Run kubectl hardpoint status --trouble."
          runbook_url: docs/operating.md#a-devices-condition
      - alert: HardpointHardwareMissing
        expr: hardpoint_devices_missing > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} of {{ $labels.resource }} on {{ $labels.node }} are missing. Run kubectl hardpoint doctor --node {{ $labels.node }}."
          runbook_url: docs/operating.md#missing-hardware
      - alert: HardpointPodDeviceFault
        expr: hardpoint_held_device_fault == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.resource }} of {{ $labels.namespace }}/{{ $labels.pod }} on {{ $labels.node }} is {{ $labels.fault }}. Run kubectl hardpoint status --trouble."
          runbook_url: docs/operating.md#recovery
      - alert: HardpointNotRegistered
        expr: hardpoint_registered == 0 unless hardpoint_yielded == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The kubelet on {{ $labels.node }} is not listening for {{ $labels.resource }}. Run kubectl hardpoint doctor --node {{ $labels.node }}."
          runbook_url: docs/operating.md#doctor
      - alert: HardpointAllocationsRefused
        expr: increase(hardpoint_allocation_errors_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Pods on {{ $labels.node }} were refused {{ $labels.resource }}."
          runbook_url: docs/operating.md#one-holder
      - alert: HardpointConfigInvalid
        expr: hardpoint_config_valid == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.node }} runs on an older config, and would fail to restart."
          runbook_url: docs/install.md#changes
      - alert: HardpointWebhookCertificateExpiring
        expr: hardpoint_webhook_certificate_expiry_timestamp_seconds - time() < 7 * 24 * 3600
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pod }} has no certificate, or one that ends within a week."
          runbook_url: docs/enclaves.md#certificates
