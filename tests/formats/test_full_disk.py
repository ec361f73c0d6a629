"""A writer whose file cannot grow says so and leaves nothing, and the process lives on."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import errno, os, resource, sys
import numpy as np
import garage_batches as gb
from tests.builders import two_episodes

folder, format = sys.argv[1:]
path = f"{folder}/out"
batch = two_episodes(agent_infos={"x": np.array(["a"] * 7)}).to_trajectories()
usual = resource.getrlimit(resource.RLIMIT_FSIZE)
for size in [*range(0, 3000, 250), *range(3000, 60_000, 1500)]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        gb.write(batch, path, format=format)
        break
    except gb.StorageError as error:
        assert os.strerror(errno.EFBIG) in str(error), error
        assert not os.listdir(folder)
resource.setrlimit(resource.RLIMIT_FSIZE, usual)
assert size > 2000
assert gb.read(path) == batch
"""


@pytest.mark.parametrize("format", ["d4rl", "minari", "parquet"])
def test_a_write_may_fail_at_any_size(tmp_path, format):
    pytest.importorskip("resource")
    pytest.importorskip("pyarrow" if format == "parquet" else "h5py")
    command = [sys.executable, "-B", "-c", SCRIPT, str(tmp_path), format]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
