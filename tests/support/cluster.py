"""A Ray cluster of the tests' own, on loopback."""

import os
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from spanwise.utils.ray_cluster import ray_session

OBJECT_STORE_BYTES = 100 << 20


@contextmanager
def local_cluster(nodes=1, cpus=2, gpus=0):
    """Yields `ray`. Each node is a raylet with its own object store, and claims `cpus` and `gpus`, real or not."""
    import ray
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    assert not ray.is_initialized(), "another test has left its cluster running"
    size = {"num_cpus": cpus, "num_gpus": gpus, "object_store_memory": OBJECT_STORE_BYTES}
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, RAY_ADDRESS="local", RAY_enable_worker_prestart="0"))
        stack.enter_context(ray_session(**size))
        head = ray._private.worker.global_worker.node
        for _ in range(nodes - 1):
            ports = dict.fromkeys(("node_manager_port", "min_worker_port", "max_worker_port"), 0)
            params = RayParams(
                gcs_address=head.gcs_address,
                include_log_monitor=False,
                dashboard_agent_listen_port=None,
                **ports,
                **size,
            )
            node = Node(params, shutdown_at_exit=False)
            stack.callback(node.kill_all_processes, check_alive=False, allow_graceful=True, wait=True)
        yield ray
