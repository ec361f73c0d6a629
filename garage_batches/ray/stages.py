"""Functions of batches as the stages of a Ray Data job: the first, a middle one, and the last."""

import functools
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import ray.data

from garage_batches.ray.rows import pa, schema_for, to_batch, to_table

Options = Mapping[str, Any]

# Ray runs two stages in one task only if they agree on these. Otherwise it keeps CPUs back for the
# second, and `concurrency=2` on two CPUs would run one task at a time.
_PLACEMENT = {"concurrency", "num_cpus", "num_gpus", "memory", "resources", "accelerator_type"}
_PLACEMENT |= {"label_selector", "fallback_strategy", "max_calls", "runtime_env"}


def require_cluster() -> None:
    """Refuse to go on where Ray Data would start a cluster of its own."""
    if not ray.is_initialized():
        raise RuntimeError(
            "This process has not joined a Ray cluster, and garage_batches never starts one. "
            "Call ray.init() first."
        )


def source_stage(
    name: str,
    make: Callable[[Any], Iterable[Any]],
    tasks: Sequence[tuple[Any, int]],
    options: Options,
    keep: object = None,
    reward_shape: tuple[int, ...] | None = None,
) -> ray.data.Dataset:
    """A data set, in order, of the batches `make(argument)` for each `(argument, runs)` task.

    `keep` lives as long as the data set does. Without `reward_shape`, Ray runs a task when
    it is asked for the schema.
    """
    schema = None if reward_shape is None else schema_for(reward_shape)
    source = _Source(name, make, tasks, keep, schema)
    ds = ray.data.read_datasource(source, **{"override_num_blocks": len(tasks), **options})
    ds.context.execution_options.preserve_order = True  # on this data set's own copy of the context
    return _placed(ds, options)


def map_stage(
    ds: ray.data.Dataset, fn: Callable[[Any], Any], name: str, options: Options
) -> ray.data.Dataset:
    """A data set of the table that `fn` makes of each block's batch."""
    require_cluster()
    if not hasattr(ds, "map_batches"):
        raise TypeError(f"{name}() needs a ray.data.Dataset, but got a {type(ds).__name__}.")

    def on_block(table: Any) -> Iterator[Any]:
        if len(table):
            yield fn(to_batch(table))

    on_block.__name__ = name  # Ray's progress bars show it
    options = {"batch_size": None, **options}
    # map_batches refuses whole blocks on a GPU. Ray's own map_groups uses the other for that.
    whole_blocks_on_gpu = options.get("num_gpus") and options["batch_size"] is None
    map_batches = ds.map_batches_internal if whole_blocks_on_gpu else ds.map_batches
    return _placed(map_batches(on_block, batch_format="pyarrow", **options), options)


def final_stage(ds: ray.data.Dataset, fn: Callable[[Any], Any], name: str) -> Iterator[Any]:
    """`fn` of each block's batch, in order. Only what it returns comes to the driver."""
    options = dict(getattr(ds, "_garage_batches_placement", {}))
    options["compute"] = ray.data.TaskPoolStrategy(options.pop("concurrency", None))
    packed = map_stage(ds, lambda x: pa.table({"result": [pickle.dumps(fn(x))]}), name, options)
    return (pickle.loads(row["result"]) for row in packed.iter_rows())


def _placed(ds: Any, options: Options) -> ray.data.Dataset:
    """Note where the last stage of `ds` runs, so that a final one can share its tasks."""
    placement = {key: value for key, value in options.items() if key != "batch_size"}
    if isinstance(placement.get("compute"), ray.data.TaskPoolStrategy):
        placement.setdefault("concurrency", placement.pop("compute").size)
    # After any other option the stages stay apart, and the final one should then ask for no GPU.
    ds._garage_batches_placement = placement if placement.keys() <= _PLACEMENT else {}
    return ds  # type: ignore[no-any-return]


class _Source(ray.data.Datasource):
    """Read tasks that do not depend on the size of the cluster."""

    def __init__(
        self, name: str, make: Any, tasks: Sequence[Any], keep: object, schema: Any
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._task_name, self._make, self._tasks, self._keep = name, make, tasks, keep
        self._schema = schema

    def get_name(self) -> str:
        return self._task_name

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: object, **__: object) -> list[Any]:
        # Stored once, not in each task: it may hold a policy's weights, or the bounds of images.
        run = functools.partial(_run, ray.put(self._make))
        metadata = functools.partial(
            ray.data.block.BlockMetadata, size_bytes=None, exec_stats=None, input_files=None
        )
        return [
            ray.data.ReadTask(
                functools.partial(run, argument), metadata(num_rows=runs), self._schema
            )
            for argument, runs in self._tasks
        ]


def _run(make: Any, argument: Any) -> Iterator[Any]:
    return map(to_table, ray.get(make)(argument))
