"""A two-node Ray cluster on loopback. Prints its address, and removes a node on the first line."""

import sys

from dreamer.collection.ray_workers import local_ray

with local_ray():
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
    # Notice a lost node in seconds.
    checks = {
        "health_check_initial_delay_ms": 0,
        "health_check_period_ms": 1000,
        "health_check_failure_threshold": 5,
    }
    cluster = Cluster(
        True, head_node_args=node | {"include_dashboard": False, "_system_config": checks}
    )
    second = cluster.add_node(**node)
print(cluster.address, flush=True)
sys.stdin.readline()
cluster.remove_node(second, allow_graceful=False)
sys.stdin.readline()
cluster.shutdown()
