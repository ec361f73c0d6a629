"""What Accelerate's `prepare` makes of a loader over a `BatchDataset`.

Left alone, it reads an iterable data set on one process and deals out the rows. That loses the
other ranks' shares, repeats rows to even out the last batch, and takes nothing but tensors.
"""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

from accelerate import data_loader  # type: ignore[import-untyped]
from torch.utils.data import IterableDataset

from garage_batches.torch.dataset import BatchDataset

_prepare = data_loader.prepare_data_loader


@functools.wraps(_prepare)
def prepare_data_loader(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    """Let each process read its own share of a `BatchDataset`. Other loaders are as ever."""
    dataset = getattr(dataloader, "dataset", None)
    if not isinstance(dataset, BatchDataset):
        for inner in _wrapped_in(dataset):
            if inner._ask_torch:  # Accelerate divides the outer one's batches among the ranks
                inner._ranks, inner._ask_torch = (0, 1), False
        return _prepare(dataloader, *args, **kwargs)
    arguments = inspect.signature(_prepare).bind(dataloader, *args, **kwargs).arguments
    arguments["dispatch_batches"] = False
    if dataset._ask_torch or dataset._ranks[1] == 1:
        # Accelerate knows which processes need the same data, as under tensor parallelism.
        shard = _prepare(**arguments | {"use_stateful_dataloader": False}).dataset
        ranks = (0, 1) if shard is dataset else (shard.process_index, shard.num_processes)
        dataset._ranks, dataset._ask_torch = ranks, False
    alone = {"num_processes": 1, "process_index": 0, "torch_device_mesh": None}
    prepared = _prepare(**arguments | alone)
    if type(prepared) is not data_loader.DataLoaderShard:  # XLA's wrapper
        return prepared
    loader: Any = object.__new__(_PreparedLoader)
    vars(loader).update(vars(prepared))
    return loader


def _wrapped_in(dataset: Any) -> Iterator[BatchDataset[Any]]:
    """Each `BatchDataset` among an iterable data set's attributes, as in a `ChainDataset`."""
    waiting, seen = [dataset], set()
    while waiting:
        if isinstance(outer := waiting.pop(), BatchDataset):
            yield outer
        elif isinstance(outer, IterableDataset) and id(outer) not in seen:
            seen.add(id(outer))
            for value in vars(outer).values():
                waiting += value if isinstance(value, (list, tuple)) else [value]


class _PreparedLoader(data_loader.DataLoaderShard):  # type: ignore[misc]
    """Leaves counting epochs to the data set. Its parent would reset a resumed one to epoch 0."""

    _is_starting = False

    @property
    def iteration(self) -> int:
        """The next epoch, which `skip_first_batches` hands on to the loader that it makes."""
        return int(self.dataset.state_dict()["epoch"])

    @iteration.setter
    def iteration(self, _: int) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        self._is_starting = True
        yield from super().__iter__()

    def set_epoch(self, epoch: int) -> None:
        """As the data set's, but a place in that epoch from which it is to resume is kept."""
        state = self.dataset.state_dict()
        if not (self._is_starting or (epoch == state["epoch"] and "start_batch" in state)):
            self.dataset.set_epoch(epoch)
        self._is_starting = False
