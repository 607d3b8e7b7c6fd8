"""Nitro pods, right and wrong. The cluster tests ask kubectl of them, and the kernel tests run them."""

import copy
from typing import NamedTuple

import yaml

from tests.support import REPO

SLOT, CPUS = "aws.ec2.nitro/nitro_enclaves", "aws.ec2.nitro/nitro_enclaves_cpus"
PAGES = "hugepages-2Mi"
SOUND = {SLOT: 1, CPUS: 2, PAGES: "64Mi"}
RECIPE = yaml.safe_load((REPO / "examples/nitro/hello.yaml").read_text())
RECIPE_LIMITS = RECIPE["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"]


class Mistake(NamedTuple):
    limits: dict
    warning: str  # kubectl and doctor both say this
    failure: str  # the program in the container says this


# They are for a node that advertises its CPUs, and has two to a core.
MISTAKES = {
    "no-pages": Mistake({SLOT: 1, CPUS: 2}, "but no huge pages", "NE_SET_USER_MEMORY_REGION: errno 14"),
    "few-pages": Mistake(SOUND | {PAGES: "32Mi"}, "an enclave needs 64Mi", "NE_START_ENCLAVE: errno 268"),
    "odd-cpus": Mistake(SOUND | {CPUS: 3}, "takes whole cores", "NE_START_ENCLAVE: errno 269"),
    "no-slot": Mistake({CPUS: 2, PAGES: "64Mi"}, "but no slot", "open: errno 2"),
}
# This fails only while other pods have the whole pool.
NO_CPUS = Mistake({SLOT: 1, PAGES: "64Mi"}, "but no enclave CPUs", "NE_CREATE_VM: errno 272")


def recipe_pod(name, limits=None, **container):
    """A pod of the recipe's Deployment, with other limits or other fields in its container."""
    spec = copy.deepcopy(RECIPE["spec"]["template"]["spec"])
    spec["containers"][0] |= container
    if limits is not None:
        spec["containers"][0]["resources"]["limits"] = {**limits, "memory": "256Mi"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
