"""What a file or a folder that cannot be read seems to be, and the way in."""

import re
from pathlib import Path

from garage_batches.core.errors import StorageError
from garage_batches.core.messages import Message
from garage_batches.files.file import File, read_json
from garage_batches.files.paths import files_in, in_order, is_file, is_folder, names_in
from garage_batches.files.remote.requests import without_secrets

SPLIT_CELLS = (
    "Split those into numbers first, as in frame[name] = [numpy.float32(cell.strip('[]')"
    ".replace(',', ' ').split()) for cell in frame[name]]."
)
_PACKED = "It is RLlib's output, with observations that are pickled, and pickles are never loaded."
RLLIB_COLUMNS = (
    f"{_PACKED} If you trust it, load it as frame = pandas.read_parquet(path), and pass "
    "frame.assign(obs=frame.obs.map(unpack), new_obs=frame.new_obs.map(unpack)), with unpack from "
    "ray.rllib.utils.compression. Or record with output_compress_columns=[]."
)
RLLIB_EPISODES = (
    "It seems to be RLlib's episodes, which are serialized objects. Record with "
    "output_write_episodes=False and output_compress_columns=[], and pass "
    "pandas.read_parquet(path)."
)
_RLLIB_PACKED = (
    f"{_PACKED} If you trust it, take JsonReader and concat_samples from RLlib, and pass "
    "concat_samples(list(JsonReader(path).read_all_files()))."
)
_RLLIB_PLAIN = (
    "It is RLlib's JSON, with a batch of steps on each line. Pass "
    "pandas.concat(pandas.DataFrame(json.loads(line)) for line in open(path))."
)
_RLLIB_AGENTS = (
    "It is RLlib's JSON for several agents. Load it with RLlib's JsonReader, join one policy's "
    "batches, and pass the rows of one agent_index as a dict of arrays."
)
_TF_AGENTS = (
    "It is a TFRecord of TF-Agents, whose types are in the .spec file beside it. Load it as steps "
    "= list(tf_agents.utils.example_encoding_dataset.load_tfrecord_dataset([path], "
    "as_trajectories=True, add_batch_dim=False).as_numpy_iterator()), and pass "
    "pandas.DataFrame(steps).drop('policy_info', axis=1)."
)
_TFRECORD = (
    "It is a TFRecord with no features.json or .spec file beside it, so its types are unknown. "
    "For RLDS, fetch the whole folder and pass that. Otherwise parse it with TensorFlow, and pass "
    "a list with a dict of arrays for each episode."
)
_ROS = (
    "It seems to be a ROS bag, whose topics each keep their own time, and so make no steps. Read "
    "it with the package rosbags, sample the topics at one rate, and pass a list with a dict of "
    "observations and actions for each episode."
)
_PICKLE = (
    "It seems to be a pickle. Pickles are never loaded, since one can run any code. If you trust "
    "it, load it yourself, and pass the dict of arrays or the list of episodes that it holds."
)
_ARRAY = (
    "It is a single array. Load it, and pass a dict of such arrays with their names, as in "
    "{'obs': numpy.load(path), ...}."
)
_ARCHIVE = "It seems to be compressed, or an archive. Unpack it first."
_BY_START = {
    b"\x93NUMPY": _ARRAY,
    **dict.fromkeys([b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"], _PICKLE),
    **dict.fromkeys([b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"], _ARCHIVE),
    **dict.fromkeys([b"#ROSBAG V", b"\x89MCAP"], _ROS),
    b'{"type": "MultiAgentBatch"': _RLLIB_AGENTS,
}
_SEARCHED_BYTES = 1 << 24


def not_found(path: Path) -> StorageError:
    """The error for a path at which there is nothing. It may be meant as a name on the hub."""
    shown = without_secrets(str(path)) if ":/" in path.as_posix()[2:] else path  # a mistyped URL
    message = f"{shown} does not exist, and is not the id of a local Minari data set."
    name = path.as_posix()
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not path.suffix[1:2].isalpha():
        message += (
            f" For the set of that name on the Hugging Face hub, pass 'hf://datasets/{name}'."
        )
    return StorageError(message)


def unknown_file(path: Path, start: bytes) -> StorageError:
    """The error for a file that is no table, going by its first bytes and its name."""
    if message := _by_signature(path, start):
        return StorageError(message)
    is_text = start.isascii() and b"\0" not in start
    if start.lstrip().startswith((b"{", b"[")):
        return StorageError(
            "It seems to be JSON. If it describes a data set, pass the folder of that. If it holds "
            "the data, load it, and pass a dict of arrays, a list of episodes, or "
            "pandas.DataFrame(steps) for a list of steps."
        )
    if path.suffix.lower() in (".csv", ".tsv") or (is_text and start.count(b",") > 1):
        separator = ", sep='\\t'" * (b"\t" in start)
        return StorageError(
            f"It seems to be a CSV file, and those are not parsed. Pass pandas.read_csv(path"
            f"{separator}), or save that with to_parquet()."
        )
    if path.suffix.lower() == ".tar":
        return StorageError(_ARCHIVE)
    return StorageError("It is not an HDF5, .npz or Parquet file. Pickles are never loaded.")


def _by_signature(path: Path, start: bytes) -> str | None:
    if is_file(path.parent / f"{path.name}.spec"):
        return _TF_AGENTS
    if ".tfrecord" in path.name:
        is_rlds = is_file(path.parent / "features.json")
        return (
            f"It is a shard of an RLDS set. Pass its folder, {path.parent}."
            if is_rlds
            else _TFRECORD
        )
    if start.startswith(b'{"type": "SampleBatch"'):
        is_packed = re.search(rb'"(new_)?obs": "', File(path).read(0, _SEARCHED_BYTES))
        return _RLLIB_PACKED if is_packed else _RLLIB_PLAIN
    if start.startswith(b"SQLite format 3") and path.suffix.lower() == ".db3":
        return _ROS
    return next((x for signature, x in _BY_START.items() if start.startswith(signature)), None)


def unknown_zip(names: list[str]) -> StorageError:
    """The error for a zip file with no arrays in it."""
    if any(name.endswith(".pkl") for name in names):  # as torch.save writes
        return StorageError(_PICKLE)
    return StorageError(f"It is a zip file with no arrays. Unpack it first: {names!s:.200}.")


def unknown_folder(folder: Path) -> StorageError:
    """The error for a folder of no format that is read."""
    names = [name for name in in_order(names_in(folder)) if name[0] != "."]
    if message := lance(folder) or _tensordict(folder) or single_arrays(folder):
        return StorageError(message)
    files = [folder / name for name in names[:8] if is_file(folder / name)]
    for path in files:
        message = _by_signature(path, File(path).read(0, 64))
        if message and message not in (_ARCHIVE, _PICKLE, _ARRAY):
            return StorageError(f"{path.name}: {message}")
    is_split = any(path.suffix.lower() == ".parquet" for path in files)
    return StorageError(
        Message(
            "The folder has neither manifest.json nor Minari's metadata.json nor LeRobot's "
            "meta/info.json, and is of no other known format. If it holds data sets, pass one of "
            f"them: {names[:20]!s:.1000}{' and more' * (len(names) > 20)}.",
            Message(" If each file is an episode, pass $format.", format="episodes")
            if files
            else "",
            " If they are the parts of one table, pass pandas.read_parquet(path)." * is_split,
        )
    )


def single_arrays(folder: Path) -> str | None:
    """What to do with a folder that has a `.npy` file for each column, or with one of such."""
    load = "{{x.stem: numpy.load(x) for x in {}.glob('*.npy')}}".format
    if files_in(folder, ".npy"):
        return (
            f"It has a .npy file for each array. Pass {load('Path(path)')}, in a list if it is one "
            "episode."
        )
    names = [name for name in in_order(names_in(folder)) if name[0] != "."]
    if any(files_in(folder / name, ".npy") for name in names[:8]):
        return (
            "Its folders have a .npy file for each array. If each is an episode, pass "
            f"[{load('folder')} for folder in sorted(Path(path).iterdir(), key=lambda x: "
            "(len(x.name), x.name)) if any(folder.glob('*.npy'))]."
        )
    return None


def lance(folder: Path) -> str | None:
    """What to do with a folder that is a Lance table, or has one with a row for each frame."""
    if is_folder(folder / "_versions"):
        return "It is a Lance table. Pass lance.dataset(path).to_table()."
    tables = [f"{x}{name}" for x in ("", "data/") for name in names_in(folder / x)]
    if not (tables := [name for name in tables if name.endswith(".lance")]):
        return None
    frames = min(tables, key=lambda name: (not name.endswith("frames.lance"), len(name)))
    return (
        "It seems to be LeRobot on Lance, whose tables are not read. Open the LeRobot set that it "
        "was converted from, by path or URL. Or, for all but the videos, pass "
        f"lance.dataset(f'{{path}}/{frames}').to_table(), and name its observations in columns."
    )


def _tensordict(folder: Path) -> str | None:
    """A replay buffer's files have its capacity, and only its metadata says how much is filled."""
    inner = "/storage" * is_file(folder / "storage/meta.json")
    stored = folder / "storage" if inner else folder
    if not is_file(stored / "meta.json") or "_type" not in read_json(stored / "meta.json"):
        return None
    rows = ""
    if is_file(stored / "storage_metadata.json"):
        filled = read_json(stored / "storage_metadata.json").get("len")
        rows = f"[:{filled}]" if isinstance(filled, int) else ""
    path = f"f'{{path}}{inner}'" if inner else "path"
    return (
        "It is a memory-mapped TensorDict, as TorchRL saves rollouts and replay buffers. If you "
        f"trust it, pass tensordict.TensorDict.load_memmap({path}){rows}."
    )
