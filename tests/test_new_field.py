"""A new per-step field is one declaration: tried on a copy of the package that has one."""

import shutil
import subprocess
import sys
from pathlib import Path

import garage_batches

LAST_FIELD = '    agent_infos: Infos = declare("step", "infos")\n'
NEW_LEAF = """from garage_batches.core.spaces import make_leaf
REAL = make_leaf("weight", np.float64, -np.inf, np.inf, "fiub")"""
NEW_FIELD = '    weights: ArrayT = declare("step", REAL, default=1.0)\n'


def test_one_declaration_carries_a_field_everywhere(tmp_path):
    copy = shutil.copytree(garage_batches.__path__[0], tmp_path / "garage_batches")
    source = (copy / "batches/fields.py").read_text()
    assert LAST_FIELD in source
    source = source.replace("\nT = ", f"\n{NEW_LEAF}\nT = ")
    (copy / "batches/fields.py").write_text(source.replace(LAST_FIELD, LAST_FIELD + NEW_FIELD))
    trial = shutil.copy(Path(__file__).with_name("new_field_trial.py"), tmp_path)
    released = Path(__file__).parent / "released/0.1.0"
    subprocess.run(
        [sys.executable, "-W", "error::UserWarning", trial, released], cwd=tmp_path, check=True
    )
