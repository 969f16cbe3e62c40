"""The gauges of models and replicas, which are set only when metrics are scraped."""

from collections.abc import Mapping

from tokenport.metrics import Metrics
from tokenport.models.deployment import Deployment


def update_model_gauges(gauges: Metrics, deployments: Mapping[str, Deployment]) -> None:
    gauges.replica_up.clear()
    gauges.model_up.clear()
    for name in {*deployments, *gauges.waiting_by_model}:
        gauges.waiting.labels(name).set(gauges.waiting_by_model[name])
    for name, deployment in deployments.items():
        up = {
            replica.name: bool(deployment.model) and replica.status.state == "ready"
            for replica in deployment.pool.replicas
        }
        gauges.model_up.labels(name).set(any(up.values()))
        for replica_name, is_up in up.items():
            gauges.replica_up.labels(name, replica_name).set(is_up)
