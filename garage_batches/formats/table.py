"""Any table with a row for each step: HDF5, `.npz`, Parquet, a dict of arrays or a DataFrame."""

from collections.abc import Mapping

import numpy as np

from garage_batches.core.arrays import take
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import Nest, leaves
from garage_batches.files.containers import zips
from garage_batches.tables import refusals
from garage_batches.tables.flat import add_time_limits, find_runs
from garage_batches.tables.mapping import BOUNDARIES, END_FLAGS, ROW_NUMBERS, map_columns
from garage_batches.tables.names import usual_columns
from garage_batches.tables.raw import RawTable, raw_table
from garage_batches.tables.row_numbers import number_episodes
from garage_batches.tables.source import Format, Location, Options, RawData


def _open(location: Location, options: Options) -> RawData:
    if not location.keys and location.start.startswith(zips.SIGNATURE):
        raise refusals.unknown_zip(list(zips.sizes_in(location.file)))
    return RawData.of(flat_table(location.keys, options))


def flat_table(keys: Mapping[str, Nest], options: Options) -> RawTable:
    """The episodes in these columns."""
    named = {name: x for name, x in keys.items() if name != "__index_level_0__"}
    _refuse_rllib(named)
    names = usual_columns(named, options.columns or {})
    fields = map_columns(named, {}, names, boundaries=BOUNDARIES + ROW_NUMBERS)
    refuse_odd_cells(fields)
    _refuse_batched(named, fields)
    if "timeouts" not in names:
        add_time_limits(fields, named)
    begins_at_reset = number_episodes(fields)
    lengths, endings, flags, findings = find_runs(fields, options)
    if not begins_at_reset:
        fields["from_reset"] = np.arange(len(lengths)) > 0
    return raw_table(lengths, endings, fields, findings, flags=flags)


def _refuse_batched(named: Mapping[str, Nest], fields: Mapping[str, Nest]) -> None:
    if "next" in named and len(getattr(fields.get("dones"), "shape", ())) > 2:
        raise StorageError(
            "It seems to be a TorchRL rollout of several environments. Pass rollout.reshape(-1), "
            "which puts them one after another."
        )
    flags = (fields[name] for name in END_FLAGS if name in fields)
    if any(getattr(x, "shape", ())[1:2] > (1,) for x in flags):
        raise StorageError(
            "Its flags have more than one number in each row. If the first axis counts episodes, "
            "pass a dict for each: [dict(zip(data, x)) for x in zip(*data.values())]."
        )


def _refuse_rllib(named: Mapping[str, Nest]) -> None:
    packed = named.get("obs") if "eps_id" in named else named.get("item")
    if hasattr(packed, "dtype") and packed.dtype.kind in "OUS":  # type: ignore[union-attr]
        raise StorageError(refusals.RLLIB_COLUMNS if "eps_id" in named else refusals.RLLIB_EPISODES)


def refuse_odd_cells(fields: Mapping[str, Nest]) -> None:
    """Refuse observations or actions that are objects, or arrays printed as text."""
    for (name, *_), x in leaves({name: fields[name] for name in ("observations", "actions")}):
        if x.dtype.kind == "O":
            raise StorageError(
                f"The cells of {name} are missing, differ in shape, or are objects, which are "
                "never unpickled. If each row of a table is an episode, pass the rows, as in "
                "frame.to_dict('records')."
            )
        is_text = x.dtype.kind == "U" and len(x.shape) == 1 and x.shape[0]
        if is_text and take(x, slice(0, 1))[0].startswith(("[", "array(", "tensor(")):
            raise StorageError(
                f"The cells of {name} are arrays printed as text. {refusals.SPLIT_CELLS}"
            )


FORMAT = Format(
    "table", Location.is_table, _open, options=("ends", "columns"), compares_images=True
)
