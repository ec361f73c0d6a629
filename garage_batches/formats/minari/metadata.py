"""A data set's metadata as entries of Minari's, and back. Nothing that they name is imported."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from garage_batches.store.metadata import SEEDS, Metadata, check_metadata
from garage_batches.tables.own_fields import OWN

# What would mean something else to Minari, or stop it from loading the set, goes under this key.
_ASIDE = f"{OWN}_metadata"
_SPECS = ("env_spec", "eval_env_spec")
_PEOPLE = ("author", "author_email")
# These describe the files, so each set has its own.
_OF_FILES = (
    *("observation_space", "action_space", "total_episodes", "total_steps", "dataset_size"),
    *("data_format", "jpeg_encoding", "minari_version", OWN, _ASIDE),
)


def to_minari(metadata: Metadata) -> dict[str, Any]:
    """The entries for `metadata.json`. Seeds that `seeds_of` gives belong to the episodes."""
    entries: dict[str, Any] = {}
    aside: dict[str, Any] = {}
    for key, value in metadata.items():
        if key in _SPECS and _describes_env(
            text := value if isinstance(value, str) else json.dumps(value)
        ):
            entries[key] = text
        elif key in (*_OF_FILES, *_SPECS, "dataset_id") or (key in _PEOPLE and not _is_list(value)):
            aside[key] = value
        elif key != SEEDS or not seeds_of(metadata):
            entries[key] = value
    return entries | {_ASIDE: json.dumps({"metadata": aside, "limit": limit_in(entries)})}


def seeds_of(metadata: Metadata) -> list[int | None]:
    """The seeds, if there are any and HDF5 can hold them."""
    seeds = metadata.get(SEEDS)
    known = [seed for seed in seeds if seed is not None] if isinstance(seeds, list) else []
    fit = known and all(type(seed) is int and -(2**63) <= seed < 2**64 for seed in known)
    return list(metadata[SEEDS]) if fit else []


def from_minari(entries: Mapping[str, Any]) -> dict[str, Any]:
    """What is strict JSON among the entries, less those that describe the files."""
    metadata = {}
    for key, value in entries.items():
        plain = value.tolist() if isinstance(value, np.ndarray) else value
        if key not in _OF_FILES and _is_json({key: plain}):
            metadata[key] = _parsed(plain) if key in _SPECS else plain
    if OWN in entries:
        metadata.pop("dataset_id", None)
        return metadata | dict(_aside(entries).get("metadata", {}))
    if isinstance(env_spec := metadata.get("env_spec"), dict) and "id" in env_spec:
        metadata.setdefault("env_id", env_spec["id"])
    return metadata


def limit_in(entries: Mapping[str, Any]) -> Any:
    """The environment's time limit, unless it was so when our copy of the spec was written."""
    limit = json.loads(entries.get("env_spec") or "{}").get("max_episode_steps")
    return None if limit == _aside(entries).get("limit") else limit


def _aside(entries: Mapping[str, Any]) -> Any:
    return json.loads(entries.get(_ASIDE, "{}"))


def _parsed(text: Any) -> Any:
    """JSON text as its value. It stays text if it has what strict JSON lacks, such as Infinity."""
    try:
        value = json.loads(text)
    except (TypeError, ValueError):
        return text
    return value if _is_json({"": value}) else text


def _describes_env(text: str) -> bool:
    try:
        return bool(json.loads(text).keys() >= {"id", "entry_point", "additional_wrappers"})
    except (AttributeError, ValueError):
        return False


def _is_json(metadata: object) -> bool:
    try:
        check_metadata(metadata)
    except ValueError:
        return False
    return True


def _is_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(x, str) for x in value)
