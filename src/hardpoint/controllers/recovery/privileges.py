"""What recovery lacks, found out before a device fails."""

from hardpoint.clients.cri import ContainerRuntime
from hardpoint.clients.grpc import RpcError
from hardpoint.clients.kube import ApiError, Client

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


async def missing_privileges(client: Client, runtime: ContainerRuntime, replacing: bool) -> str:
    missing = []
    try:
        await runtime.ready_sandboxes()
    except RpcError as error:
        missing.append(str(error))
    try:
        for verb in ("get", "delete") if replacing else ("get",):
            asked = {"resourceAttributes": {"verb": verb, "resource": "pods"}}
            review = await client.create(_REVIEWS, {"metadata": {}, "spec": asked})
            if not review.get("status", {}).get("allowed"):
                missing.append(f"the agent may not {verb} pods")
    except ApiError as error:
        missing.append(f"asking the API server: {error}")
    return "; ".join(missing)
