"""Two real processes see each step once an epoch, under DDP, Accelerate and Lightning."""

import importlib.util
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.marks import slow

pytest.importorskip("torch")
pytest.importorskip("torchdata")
two_ranks = importlib.import_module("tests.torch.two_ranks")

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and names Linux's loopback")
ROOT = Path(__file__).parents[2]


def train_two(folder, jobs):
    """Each rank's epochs of each job."""
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    # The group is made through a file, so this address only stops the trainers from choosing one.
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "HF_HUB_OFFLINE": "1"}
    shared |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", two_ranks.__name__, str(folder), *jobs]
    ranks = [
        subprocess.Popen(command, cwd=ROOT, env=os.environ | shared | {"RANK": r, "LOCAL_RANK": r})
        for r in "01"
    ]
    try:
        assert [process.wait(500) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


def steps(*batches):
    return sorted(itertools.chain(*batches))


# One test for each library, so that its two processes start once, however tests are distributed.
@pytest.mark.parametrize("library", ["torch", *slow("accelerate", "lightning")])
def test_each_step_comes_once_an_epoch_and_shares_change(library, tmp_path):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    jobs = [name for name in two_ranks.JOBS if name.startswith(library)]
    results = train_two(tmp_path, jobs)
    for job in jobs:
        first, second = (result[job] for result in results)
        assert isinstance(first, list) and isinstance(second, list), f"{job}: {first}\n{second}"
        count = 32 if "wrapped" in job else two_ranks.STEPS
        assert len(first) == len(second) == 3, job
        for a, b in zip(first, second, strict=True):
            assert steps(*a, *b) == list(range(count)), job
            assert len(a) == len(b), job
        assert steps(*first[0]) != steps(*first[1]) != steps(*first[2]), job
        if "resumed" in job and job != "lightning, resumed between epochs":
            assert [first, second] == [result[library] for result in results], job


def test_accelerate_in_one_process_and_imported_first():
    if not importlib.util.find_spec("accelerate"):
        pytest.skip("needs accelerate")
    code = """if True:
        from accelerate import Accelerator
        from torch.utils.data import DataLoader
        from tests.torch.two_ranks import dataset, loader

        accelerator = Accelerator(cpu=True)
        ours, other = accelerator.prepare(loader(dataset()), DataLoader(range(5), batch_size=2))
        assert list(ours) == list(dataset())
        assert [accelerator.gradient_state.end_of_dataloader for _ in ours] == [False] * 8 + [True]
        assert [x.tolist() for x in other] == [[0, 1], [2, 3], [4]]
    """
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=env, check=True)
