"""A Ray cluster of two nodes on loopback."""

import os
import sys
from contextlib import contextmanager


@contextmanager
def open_cluster(home, monkeypatch, **devices):
    """Yield the cluster, with this process connected to it. `devices` are each node's options."""
    import ray
    from ray.cluster_utils import Cluster

    # Without this file in its home, Ray asks each cloud's metadata address where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 1")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    node = {"num_cpus": 1, "object_store_memory": 80 << 20} | devices
    nodes = Cluster(True, head_node_args=node | {"include_dashboard": False})
    try:
        nodes.add_node(**node)
        ray.init(nodes.address)
        yield nodes
    finally:
        ray.shutdown()
        nodes.shutdown()


def get_node_id(worker):
    """Return the ID of the Ray node that runs `worker`."""
    import ray

    return ray.get_runtime_context().get_node_id()
