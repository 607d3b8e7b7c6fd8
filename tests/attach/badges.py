"""An agent for a provider whose devices need no root: attaching one writes the pod's name in a file."""

from pathlib import Path

import hardpoint
from hardpoint import Device, NetworkData, Provider, Resource, Scan


class Badges(Provider, frozen=True):
    directory: str

    def scan(self, host, held):
        problems = {id: each.problem for id, each in held.attachments.items()}
        devices = [Device(id, problem=problems.get(id, "")) for id in "ab"]
        return Scan([Resource("example.com/badge", devices, attached=True)])

    def check_parameters(self, devices):
        if unknown := {key for device in devices for each in device.parameters for key in each} - {"title"}:
            raise ValueError(f"unknown key {min(unknown)}")

    def attach(self, host, held, devices, sandbox, annotations, save):
        for device in devices:
            path = Path(self.directory, device.id)
            if device.id not in held.attachments:
                save(device, str(path))
            titles = [each["title"] for each in device.parameters]
            path.write_text(" ".join([*titles, annotations.get("wearer", sandbox.pod)]))
            if "gate" in annotations:
                Path(annotations["gate"]).read_text()  # a FIFO
            if "fail" in annotations:
                raise ValueError(annotations["fail"])
        return {each.id: NetworkData(f"badge-{each.id}") for each in devices}

    check_seconds = 0

    @classmethod
    def check_attachment(cls, host, attachment):
        return "" if Path(attachment.saved).exists() else "it fell off"

    @classmethod
    def release(cls, host, attachment):
        if host.exists("/stuck"):
            raise OSError("it is stuck")
        Path(attachment.saved).unlink(missing_ok=True)


if __name__ == "__main__":
    from hardpoint.ports.attach import executor, health, sandboxes

    executor.POLL_SECONDS = executor.RETURN_SECONDS = health.STUCK_SECONDS = health.CHECK_SECONDS = 0.1
    executor.SKIPPED_SECONDS = executor.RETRY_SECONDS = 2
    sandboxes.ANSWER_SECONDS = 5  # so that a busy machine makes no move a slow one
    hardpoint.run(badges=Badges)
