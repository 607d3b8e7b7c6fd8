"""The manifests in examples/, for tests that need to know a pod's name."""

import yaml

from tests.support import REPO

EXAMPLES = REPO / "examples"


def as_written(path):
    return list(yaml.safe_load_all((EXAMPLES / path).read_text()))


def with_pods(objects):
    """Each Deployment gives way to one of its pods, which takes its name."""
    return [_pod_of(found) if found["kind"] == "Deployment" else found for found in objects]


def _pod_of(deployment):
    template = deployment["spec"]["template"]
    metadata = template["metadata"] | deployment["metadata"]
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
