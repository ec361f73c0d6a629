"""What `convert` and `collect` share: the checks of their output, and their last line."""

from argparse import Namespace
from pathlib import Path

from garage_batches.cli.destination import destination_of
from garage_batches.cli.terminal import WrongCall, as_wrong_call, complain, one_line
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.nest import leaves
from garage_batches.datasets.writing import check_compression
from garage_batches.files.paths import is_url
from garage_batches.files.staging import is_vacant, require_finished
from garage_batches.formats import dataset
from garage_batches.formats.registry import FORMATS, by_suffix
from garage_batches.store.compression import Compression, codecs_for
from garage_batches.store.metadata import Metadata

# These name formats that are not written, so a folder is surely not what is meant.
_OTHER_SUFFIXES = (".npz", ".npy", ".csv", ".json", ".pkl")
LEROBOT = "lerobot"


def new_output(arguments: Namespace) -> tuple[Path, str]:
    """Where to write, which must be vacant, and in which format."""
    require_finished(found := destination_of(arguments.out, arguments))
    out = found if is_url(found) else Path(arguments.out).expanduser()
    if not is_vacant(found):
        raise WrongCall(f"{out} exists already. Remove it, or choose another name.")
    formats = by_suffix()
    format = arguments.to or formats.get(out.suffix.lower())
    if not format and out.suffix.lower() in _OTHER_SUFFIXES:
        raise WrongCall(
            f"{out.suffix} files are not written. Use {', '.join(formats)} or a folder."
        )
    format = format or dataset.FORMAT.name
    with as_wrong_call():
        check_compression(arguments.compression, FORMATS[format])
    return out, format


def check_codecs(compression: Compression, format: str, spec: EnvSpec) -> None:
    """Refuse codecs that do not suit the observations, and warn of those that do nothing."""
    if compression not in (None, "none") and format == dataset.FORMAT.name:
        with as_wrong_call():
            codecs = codecs_for(compression, spec)
        if not any(codec for _, codec in leaves(codecs)):
            complain("warning", "--compression has no effect, as no observation is like an image.")


def check_rate(arguments: Namespace, format: str, known: Metadata) -> None:
    """Refuse to write LeRobot with no steps a second."""
    if format == LEROBOT and not (arguments.fps or isinstance(known.get("fps"), (int, float))):
        raise WrongCall("LeRobot needs the number of steps a second. Give it, as in --fps 30.")


def report_written(out: Path, format: str, episodes: int, steps: int) -> int:
    """Say what was written, and give the status."""
    print(f"{one_line(out)}: wrote {episodes:,} episodes and {steps:,} steps as {format}")
    return 0
