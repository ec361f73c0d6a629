"""The `.npz` rollouts of the imitation library."""

from collections.abc import Mapping

import numpy as np

from garage_batches.audit.findings import Finding
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import Nest
from garage_batches.core.step_type import MID
from garage_batches.formats.columns import flagged, pick, size_of
from garage_batches.formats.table import COMPLETE, Options, Source, Table


def open_imitation(keys: Mapping[str, Nest], _: Options) -> Source:
    """`indices` divides `acts` into episodes, and `terminal` says only that one is complete."""
    obs, acts, indices, terminal = pick(keys, "obs", "acts", "indices", "terminal").values()
    steps, episodes = acts.shape[0], size_of(terminal, "terminal")
    splits = indices[: size_of(indices, "indices")].reshape(-1)
    lengths = np.diff(splits.astype(np.int64), prepend=0, append=steps)
    if len(lengths) != episodes or (lengths < 0).any() or (splits % 1).any():
        raise StorageError(
            f"indices must divide the {steps:,} rows of acts into the {episodes:,} episodes that "
            f"terminal has, but is {splits}."
        )
    endings = np.full(episodes, MID)
    endings[flagged(terminal, "terminal", episodes)] = COMPLETE
    columns = {
        "observations": obs,
        "actions": acts,
        "rewards": keys.get("rews", np.broadcast_to(np.float32(0), steps)),
        "env_infos": {"infos": keys["infos"]} if "infos" in keys else {},
    }
    absent = Finding("warning", "no-rewards", "The file has no rewards, so all are 0.")
    findings = [] if "rews" in keys else [absent]
    return Source.of(Table(lengths, endings, columns, {"observations": "last"}, findings=findings))
