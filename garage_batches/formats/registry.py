"""Every format. Reading, writing, detection and the command's choices all follow from this list."""

from garage_batches.files.paths import can_list, is_folder, names_in
from garage_batches.formats import (
    aloha,
    d3rlpy,
    d4rl,
    dataset,
    dm_env,
    episode_npz,
    episodes,
    imitation,
    lerobot,
    maniskill,
    minari,
    ogbench,
    parquet,
    pymarl,
    rlds,
    robomimic,
    sb2,
    table,
    zarr,
)
from garage_batches.formats.minari.layout import MAIN_FILE, METADATA
from garage_batches.tables.refusals import unknown_file, unknown_folder
from garage_batches.tables.source import Format, Location

# Detection asks them in this order. ALOHA's files have a key that would make them D4RL's.
_ALL = (
    dataset.FORMAT,
    lerobot.FORMAT,
    minari.FORMAT,
    aloha.FORMAT,
    pymarl.FORMAT,
    d3rlpy.FORMAT,
    d4rl.FORMAT,
    imitation.FORMAT,
    sb2.FORMAT,
    parquet.FORMAT,
    rlds.FORMAT,
    zarr.FORMAT,
    robomimic.FORMAT,
    maniskill.FORMAT,
    dm_env.FORMAT,
    episodes.FORMAT,
    episode_npz.FORMAT,
    ogbench.FORMAT,
    table.FORMAT,
)

FORMATS = {format.name: format for format in _ALL}


def writable() -> list[str]:
    """The names of the formats that can be written."""
    return [name for name, format in FORMATS.items() if format.write or format is dataset.FORMAT]


def by_suffix() -> dict[str, str]:
    """The name of the format that each suffix of a destination stands for."""
    return {suffix: name for name, format in FORMATS.items() for suffix in format.suffixes}


def detect(location: Location) -> Format:
    """The format of a file or a folder, by its contents."""
    if isinstance(location.data, list):
        return episodes.FORMAT
    names = sorted(names_in(location.path)) if can_list(location.path) else []
    formats = list(FORMATS.values())
    if METADATA in names and not {"0", "data", MAIN_FILE}.intersection(names):
        formats.sort(key=lambda format: format is minari.FORMAT)  # any folder may have such a file
    for format in formats:
        if format.detect(location):
            return format
    if is_folder(location.path):
        raise unknown_folder(location.path)
    raise unknown_file(location.path, location.start)
