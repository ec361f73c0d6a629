"""A local Ray cluster of two nodes that cannot reach any network. Tests and benchmarks share it.

A default `ray.init()` tries cloud metadata addresses and an outside address. The settings here
keep one known version on loopback, and it runs in a network namespace that has nothing else.
The namespace has its own process ids too, so every Ray process ends with it.
"""

import contextlib
import importlib.metadata
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.namespace import isolated, why_not_isolated

VERSION = "2.61.0"
ROOT = Path(__file__).parents[2]
_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_CONFIG = "ray_bootstrap_config.yaml"


def why_unavailable():
    """The reason why no cluster can be started here, or None."""
    try:
        version = importlib.metadata.version("ray")
    except importlib.metadata.PackageNotFoundError:
        return "ray is not installed"
    if version != VERSION:
        return f"only ray {VERSION} is known to stay on loopback, and this is {version}"
    return why_not_isolated()


def run_isolated(*arguments, timeout):
    """Run Python with these arguments where `two_nodes` may be called."""
    with tempfile.TemporaryDirectory(prefix="gb") as home:
        Path(home, _CONFIG).write_text("{}")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
        own = {"HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
        return subprocess.run(
            isolated(sys.executable, *arguments),
            env=inherited | own | _SETTINGS,
            cwd=ROOT,
            capture_output=True,
            text=True,
            timeout=timeout,
        )


@contextlib.contextmanager
def two_nodes(object_store_bytes=200 << 20):
    """Start and join two nodes of one CPU each. It refuses to do so outside `run_isolated`.

    The second declares a GPU, which is enough for Ray to schedule by, whether or not it has one.
    """
    if (
        [name for _, name in socket.if_nameindex()] != ["lo"]
        or importlib.metadata.version("ray") != VERSION
        or not _SETTINGS.items() <= os.environ.items()
        or not (Path.home() / _CONFIG).exists()
    ):
        raise RuntimeError("Ray may only be started through run_isolated().")
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        for gpus in range(2):
            cluster.add_node(
                num_cpus=1,
                num_gpus=gpus,
                object_store_memory=object_store_bytes,
                include_dashboard=False,
            )
        ray.init(address=cluster.address, include_dashboard=False, log_to_driver=False)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()
