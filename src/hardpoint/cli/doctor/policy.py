"""Whether the chart's admission policy keeps each agent to its own Node."""

import re

from hardpoint.api.model import Finding
from hardpoint.cli.cluster.agents import agent_in
from hardpoint.cli.cluster.fleet import Fleet
from hardpoint.cli.cluster.objects import Object, name_of, namespace_of
from hardpoint.cli.cluster.queries import list_if_allowed
from hardpoint.cli.doctor.findings import failure, ok, warning
from hardpoint.clients.kube import Client
from hardpoint.core.names import abridged

_POLICIES = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies"
_BINDINGS = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings"
_POLICY = "hardpoint-agent-nodes"
_USER_TEST = re.compile(r'username\.(startsWith|matches)\("([^"]*)"\)')


async def check_policy(client: Client, fleet: Fleet) -> list[Finding]:
    users = _chart_users(fleet)
    if not users:
        return []
    # kustomize may have given the name a prefix or a suffix.
    policies = await list_if_allowed(
        client, _POLICIES, lambda found: _POLICY in name_of(found), gaps=fleet.gaps
    )
    bindings = await list_if_allowed(client, _BINDINGS, gaps=fleet.gaps)
    if policies is None or bindings is None:
        return []
    if not policies:
        cause = f"there is no ValidatingAdmissionPolicy {_POLICY}, so an agent may patch any Node"
        return [warning("policy", cause, "Set the chart's policy.enabled to true.")]
    bound = {
        binding["spec"]["policyName"]
        for binding in bindings
        if "Deny" in binding["spec"]["validationActions"]
    }
    in_force = [policy for policy in policies if name_of(policy) in bound]
    free = [user for user in users if not any(_applies_to(policy, user) for policy in in_force)]
    if free:
        cause = f"{name_of(policies[0])} does not hold {abridged(free)}, which may patch any Node"
        return [
            failure("policy", cause, "Render the chart again, and apply its policies and their bindings.")
        ]
    return [ok("policy", "keeps each agent to its own Node")]


def _chart_users(fleet: Fleet) -> list[str]:
    users = set()
    for daemon_set in fleet.daemon_sets:
        template = daemon_set["spec"]["template"]
        agent = agent_in(template)
        account = template["spec"].get("serviceAccountName")
        if agent and not agent.program and account:
            users.add(f"system:serviceaccount:{namespace_of(daemon_set)}:{account}")
    return sorted(users)


def _applies_to(policy: Object, user: str) -> bool:
    """This knows the two tests of a user's name that the chart has rendered."""
    for match_condition in policy["spec"].get("matchConditions") or ():
        for method, text in _USER_TEST.findall(match_condition["expression"]):
            try:
                holds = user.startswith(text) if method == "startsWith" else re.search(text, user)
            except re.error:
                holds = False
            if not holds:
                return False
    return True
