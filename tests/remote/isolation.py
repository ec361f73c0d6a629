"""Running Python where only loopback can be reached, which tests and benchmarks of URLs share.

Cloud clients that lack credentials look for them at metadata addresses, and a URL that misses our
servers would go to the real ones. To run one file of tests:

    python -m tests.remote.isolation -m pytest tests/remote/inside/test_reading.py
"""

import importlib.util
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.namespace import isolated, why_not_isolated

ROOT = Path(__file__).parents[2]
SETTINGS = {
    "AWS_ACCESS_KEY_ID": "dummy-key",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_NOT_INHERITED = ("AWS_", "HF_", "HUGGING", "XDG_", "FSSPEC_", "GARAGE_BATCHES_CACHE")


def is_isolated():
    """Whether this process was started by `run_isolated`, or by one that was."""
    if not SETTINGS.items() <= os.environ.items():
        return False
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def why_unavailable():
    """The reason why nothing can be run in isolation here, or None."""
    for module in ("fsspec", "aiohttp", "huggingface_hub", "s3fs", "moto"):
        if importlib.util.find_spec(module) is None:
            return f"{module} is not installed"
    return why_not_isolated()


def run_isolated(*arguments, **options):
    """Run Python with these arguments, dummy credentials and an empty home folder."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_NOT_INHERITED) and not name.lower().endswith("_proxy")
    }
    with tempfile.TemporaryDirectory(prefix="gb") as home:
        env = inherited | SETTINGS | {"HOME": home, "PYTHONPATH": str(ROOT)}
        return subprocess.run(isolated(sys.executable, *arguments), env=env, cwd=ROOT, **options)


if __name__ == "__main__":
    sys.exit(run_isolated(*sys.argv[1:]).returncode)
