"""Writes `rlds_*` beside it, with tensorflow-datasets 4.9.10 and TensorFlow 2.22 installed.

The episodes see 0, 1, 2, 3 and 10, 11, 12, and only the second terminates. `rlds_padded` follows
the specification, and `rlds_open_x` the builders of Open X, whose last row is a step.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds

HERE = Path(__file__).parent
STEP = {
    "observation": {
        "state": tfds.features.Tensor(shape=(1,), dtype=np.float32),
        "image": tfds.features.Image(shape=(8, 8, 3), encoding_format="png"),
        "depth": tfds.features.Image(shape=(2, 2, 1), dtype=np.float32, encoding_format="png"),
        "force": tfds.features.Tensor(shape=(2,), dtype=np.float64, encoding="zlib"),
    },
    "action": {
        "move": tfds.features.Tensor(shape=(1,), dtype=np.float32),
        "grip": tfds.features.Scalar(np.int32),
    },
    "reward": tfds.features.Scalar(np.float32),
    "language_instruction": tfds.features.Text(),
    **dict.fromkeys(["is_first", "is_last", "is_terminal"], np.bool_),
}


def step(state, states, padded):
    is_last = state == states[-1]
    acts = not (padded and is_last)
    return {
        "observation": {
            "state": np.float32([state]),
            "image": np.tile(np.uint8([10 * state, 100, 200]), (8, 8, 1)),
            "depth": np.full((2, 2, 1), state / 4, np.float32),
            "force": np.float64([state, 0.1]),
        },
        "action": {"move": np.float32([(state + 0.5) * acts]), "grip": -state * acts},
        "reward": float(state == states[-1 - padded]),
        "language_instruction": "lift",
        "is_first": state == states[0],
        "is_last": is_last,
        "is_terminal": state == 12,
    }


class Toy(tfds.core.GeneratorBasedBuilder, skip_registration=True):
    VERSION = tfds.core.Version("1.0.0")
    pkg_dir_path = HERE  # where it looks for a description

    def _info(self):
        features = {"steps": tfds.features.Dataset(STEP), "episode_metadata": {"id": np.int64}}
        return self.dataset_info_from_configs(
            features=tfds.features.FeaturesDict(features), disable_shuffling=True
        )

    def _split_generators(self, _):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for i, states in enumerate([[0, 1, 2, 3], [10, 11, 12]]):
            steps = [step(state, states, self.padded) for state in states]
            yield i, {"steps": steps, "episode_metadata": {"id": 7 + i}}


tfds.core.utils.gcs_utils._is_gcs_disabled = True  # or it looks for a copy to download
for name, padded in (("rlds_padded", True), ("rlds_open_x", False)):
    with tempfile.TemporaryDirectory() as folder:
        builder = Toy(data_dir=folder)
        builder.padded = padded
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=2)
        )
        shutil.copytree(builder.data_dir, HERE / name, dirs_exist_ok=True)
