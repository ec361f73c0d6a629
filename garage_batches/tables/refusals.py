"""What a file that cannot be read seems to be, and what to do with it."""

from pathlib import Path

from garage_batches.core.errors import StorageError

CSV_RECIPE = (
    "Load it with pandas and pass the table, as in read(pandas.read_csv(path)), or save that with "
    "to_parquet(). Cells that hold printed arrays must be split first: see "
    "docs/reference/formats.md."
)
RLLIB = (
    "It seems to be RLlib's output, whose observations are pickled, and pickles are never loaded. "
    "Unpack them with RLlib and pass the arrays in a dict, or record with "
    "output_compress_columns=[] and output_write_episodes=False, as Parquet."
)
_PICKLE = (
    "It seems to be a pickle. Pickles are never loaded, since one can run any code. If you trust "
    "it, load it yourself and pass its arrays in a dict."
)
_ARCHIVE = "It seems to be compressed, or an archive. Unpack it first."
_BY_START = {
    b"\x93NUMPY": "It is a single array. Pass a dict of such arrays, with their names.",
    **dict.fromkeys([b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"], _PICKLE),
    **dict.fromkeys([b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"], _ARCHIVE),
    **dict.fromkeys([b'{"type": "SampleBatch"', b'{"type": "MultiAgentBatch"'], RLLIB),
}


def unknown_file(path: Path, start: bytes) -> StorageError:
    """The error for a file that is no table, going by its first bytes and its suffix."""
    for signature, message in _BY_START.items():
        if start.startswith(signature):
            return StorageError(message)
    is_text = start.isascii() and b"\0" not in start
    if start.lstrip().startswith((b"{", b"[")):
        return StorageError(
            "It seems to be JSON. If it describes a data set, pass the folder of that. If it holds "
            "the steps, load it and pass them as a dict of arrays or a DataFrame."
        )
    if path.suffix.lower() in (".csv", ".tsv") or (is_text and start.count(b",") > 1):
        return StorageError(f"It seems to be a CSV file, and those are not parsed. {CSV_RECIPE}")
    return StorageError("It is not an HDF5, .npz or Parquet file. Pickles are never loaded.")


def unknown_zip(names: list[str]) -> StorageError:
    """The error for a zip file with no arrays in it."""
    if any(name.endswith(".pkl") for name in names):  # as torch.save writes
        return StorageError(_PICKLE)
    return StorageError(f"It is a zip file with no arrays. Unpack it first: {names!s:.200}.")
