"""Converting to our own format without encoding any frame a second time."""

from pathlib import Path

from garage_batches.batches.runs import no_episodes
from garage_batches.core.table import Table
from garage_batches.datasets.backend import Backend
from garage_batches.datasets.dataset import Dataset
from garage_batches.datasets.reading import OnInvalid, Reader
from garage_batches.datasets.saving import save
from garage_batches.datasets.views import joined
from garage_batches.files.errors import as_storage_error
from garage_batches.files.paths import resolve
from garage_batches.files.staging import staging
from garage_batches.formats import dataset
from garage_batches.store.codecs import Compression
from garage_batches.store.metadata import Metadata
from garage_batches.tables.errors import interruptible


def keeps_frames(reader: Reader, compression: Compression) -> bool:
    """Whether the source has encoded frames that a copy in our format might keep as they are."""
    if compression is None and reader.format != dataset.FORMAT.name:
        return False
    return next((table.has_frames for table, _ in reader.tables()), False)


def copy_as_stored(
    reader: Reader, on_invalid: OnInvalid, path: Path, compression: Compression, added: Metadata
) -> list[int]:
    """`save` a reader's runs in a new or empty folder. Gives the numbers of runs and of steps."""
    with staging(resolve(path), folder=True) as staged, interruptible():
        source = Dataset._over(_OnePass(reader, on_invalid))
        save(source, staged, compression=compression, metadata=added)
    return [len(source), source.num_steps]


class _OnePass(Backend):
    """The runs of a reader that its owner will close."""

    def __init__(self, reader: Reader, on_invalid: OnInvalid) -> None:
        with as_storage_error(reader.path):
            tables = list(reader.checked_tables(on_invalid))
            tables = tables or [no_episodes(reader.env_spec).to_trajectories()._table]
            self._kept = [joined(True, *tables)]
        self.path, self.env_spec, self.metadata = reader.path, reader.env_spec, reader.metadata

    def table(self) -> Table:
        return self._kept[0]

    def close(self) -> None:
        self._kept.clear()
