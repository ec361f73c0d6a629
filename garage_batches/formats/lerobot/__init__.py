"""LeRobot's folders: v2.0, v2.1 and v3.0 are read, and v3.0 is written.

A row is an observation and the action then chosen. There are no final observations, and mostly
neither rewards nor end flags. Where the metadata and the data disagree, the data is taken.
"""

from garage_batches.core.unknown import ENDINGS, FINALS, REWARDS
from garage_batches.files.paths import is_file
from garage_batches.formats.lerobot.folder import INFO
from garage_batches.formats.lerobot.reader import open_lerobot
from garage_batches.formats.lerobot.writer import write_lerobot
from garage_batches.tables.source import Format, Location


def _detect(location: Location) -> bool:
    """Version 1 kept its metadata in `meta_data`, and is refused by name."""
    return any(is_file(location.path / name) for name in (INFO, "meta_data/info.json"))


FORMAT = Format(
    "lerobot",
    _detect,
    open_lerobot,
    write_lerobot,
    options=("columns",),
    is_folder=True,
    holds_unknown=frozenset({ENDINGS, REWARDS, FINALS}),
    compressions=("jpeg", "h264", "av1"),
)
