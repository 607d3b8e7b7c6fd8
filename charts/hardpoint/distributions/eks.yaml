# Amazon EKS. Written from its documentation, and not run there: see docs/install.md#distributions.
agent:
  nodeRequirements:
    # Fargate runs no DaemonSets, and the agent tolerates its taint.
    - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
