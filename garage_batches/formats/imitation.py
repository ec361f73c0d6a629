"""The `.npz` rollouts of the imitation library."""

import numpy as np

from garage_batches.audit.findings import Finding
from garage_batches.core.errors import StorageError
from garage_batches.core.run_index import Ending
from garage_batches.formats.columns import flagged, pick, size_of
from garage_batches.formats.parts import make_part
from garage_batches.formats.source import Format, Location, Options, Source


def _open(location: Location, _: Options) -> Source:
    """`indices` divides `acts` into episodes, and `terminal` says only that one is complete."""
    keys = location.keys
    obs, acts, indices, terminal = pick(keys, "obs", "acts", "indices", "terminal").values()
    steps, episodes = acts.shape[0], size_of(terminal, "terminal")
    splits = indices.take(slice(size_of(indices, "indices"))).reshape(-1)
    lengths = np.diff(splits.astype(np.int64), prepend=0, append=steps)
    if len(lengths) != episodes or (lengths < 0).any() or (splits % 1).any():
        raise StorageError(
            f"indices must divide the {steps:,} rows of acts into the {episodes:,} episodes that "
            f"terminal has, but is {splits}."
        )
    endings = np.full(episodes, Ending.CUT)
    endings[flagged(terminal, "terminal", episodes)] = Ending.COMPLETE
    columns = {
        "observations": obs,
        "actions": acts,
        "rewards": keys.get("rews", np.broadcast_to(np.float32(0), steps)),
        "env_infos": {"infos": keys["infos"]} if "infos" in keys else {},
    }
    absent = Finding("warning", "no-rewards", "The file has no rewards, so all are 0.")
    findings = [] if "rews" in keys else [absent]
    return Source.of(
        make_part(lengths, endings, columns, findings, extra_rows={"observations": "last"})
    )


FORMAT = Format("imitation", lambda location: location.has("acts"), _open)
