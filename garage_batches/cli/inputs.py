"""From the command's arguments to a reader, an environment or a policy."""

import contextlib
import os
import pkgutil
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium

from garage_batches.cli.terminal import WrongCall, as_wrong_call, progress
from garage_batches.core.env_spec import EnvSpec
from garage_batches.datasets.reading import Reader
from garage_batches.files.paths import opened_anew, versions_in

# The arguments of `read` that are options of the same name.
_OPTIONS = (
    "format",
    "max_episode_length",
    "ends",
    "columns",
    "missing_final",
    "unknown_ending",
    "split",
    "pairing",
    "missing_chunks",
)


@contextlib.contextmanager
def open_reader(arguments: Namespace) -> Iterator[Reader]:
    """The data set that the arguments name, with a progress bar."""
    reader = new_reader(arguments, arguments.path)
    with reader, progress(reader.episodes) as reader.on_progress:
        yield reader


def new_reader(arguments: Namespace, source: str) -> Reader:
    """A data set, opened with the options for reading."""
    env_spec = None
    if arguments.env:
        with make_env(arguments) as env:
            env_spec = EnvSpec.from_env(env)
    options = {name: getattr(arguments, name) for name in _OPTIONS}
    with as_wrong_call():
        path = opened_anew(source, arguments.storage_options, arguments.cache)
        return Reader(path, env_spec=env_spec, **options)


def size_on_disk(path: Path) -> int:
    """The bytes of a file, or of the files in a folder, less those in hidden folders."""
    return sum(version.size for version in versions_in(path).values())


def make_env(arguments: Namespace) -> Any:
    """The environment that the user named."""
    with _importing(f"Cannot make the environment {arguments.env}"):
        return gymnasium.make(arguments.env, max_episode_steps=arguments.max_episode_length)


def find_policy(name: str) -> Any:
    """The callable that the user named as `module:name`."""
    with _importing(f"Cannot load the policy {name}"):
        policy = pkgutil.resolve_name(name)
    if not callable(policy) or isinstance(policy, type):
        raise WrongCall(f"The policy {name} must be a function or a callable object.")
    return policy


@contextlib.contextmanager
def _importing(failure: str) -> Iterator[None]:
    """Let modules be found in the working directory too, as `python -m` does."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        yield
    except Exception as error:
        raise WrongCall(f"{failure}: {error}") from error
