"""Recording the runs of a loop of one's own."""

import functools
from typing import TYPE_CHECKING, Any, Generic, overload

import gymnasium
import numpy as np
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import VectorEnv, VectorWrapper
from numpy.typing import DTypeLike, NDArray

from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.collect.autoreset import Autoreset
from garage_batches.collect.policy import PolicyStep, split_step
from garage_batches.collect.recordings import recording
from garage_batches.collect.turns import Turns
from garage_batches.core.env_spec import (
    BareActT,
    BareObsT,
    Environment,
    EnvSpec,
    NestedActT,
    NestedObsT,
    SpecActT,
    SpecObsT,
)
from garage_batches.core.types import ActT, Infos, ObsT, Parametrized

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    from garage_batches.datasets.writer import DatasetWriter

    EnvObsT = TypeVar("EnvObsT", default=Any)
    EnvActT = TypeVar("EnvActT", default=Any)

    # Which of the two it is depends on a value, so a type checker is told that it is both.
    class _Wrapper(gymnasium.Env[EnvObsT, EnvActT], VectorEnv[EnvObsT, EnvActT, Any]):
        env: Any
        unwrapped: Any

        def render(self) -> Any: ...
        def close(self, **kwargs: Any) -> None: ...
else:
    from typing import TypeVar

    EnvObsT, EnvActT = TypeVar("EnvObsT"), TypeVar("EnvActT")

    class _Wrapper(Parametrized):
        pass


class Recorder(
    _Wrapper[EnvObsT, EnvActT], RecordConstructorArgs, Generic[ObsT, ActT, EnvObsT, EnvActT]
):
    """A gymnasium wrapper that records every step, and passes everything through unchanged.

    It is a `Wrapper` around a single environment, and a `VectorWrapper` around a vector one. So is
    a subclass. Its type parameters are those of its batches, and then those of the environment.

    Args:
        env: The environment.
        env_spec: To use in place of `EnvSpec.from_env(env)`, such as one with strict bounds.
        reward_dtype: The float dtype of the stored rewards.
        writer: Where to store each run as it ends, instead of keeping it for `drain`. A single
            environment's steps go straight to it, and a vector one's runs wait in memory until
            they end. Closing either of the two stores the open runs.
    """

    @overload
    def __init__(
        self: "Recorder[NestedObsT, NestedActT, NestedObsT, NestedActT]",
        env: Environment[NestedObsT, NestedActT],
        *,
        env_spec: None = None,
        reward_dtype: DTypeLike = ...,
        writer: "DatasetWriter | None" = None,
    ) -> None: ...
    @overload
    def __init__(
        self: "Recorder[NestedObsT, NDArray[Any], NestedObsT, BareActT]",
        env: Environment[NestedObsT, BareActT],
        *,
        env_spec: None = None,
        reward_dtype: DTypeLike = ...,
        writer: "DatasetWriter | None" = None,
    ) -> None: ...
    @overload
    def __init__(
        self: "Recorder[NDArray[Any], NestedActT, BareObsT, NestedActT]",
        env: Environment[BareObsT, NestedActT],
        *,
        env_spec: None = None,
        reward_dtype: DTypeLike = ...,
        writer: "DatasetWriter | None" = None,
    ) -> None: ...
    @overload
    def __init__(
        self: "Recorder[NDArray[Any], NDArray[Any], BareObsT, BareActT]",
        env: Environment[BareObsT, BareActT],
        *,
        env_spec: None = None,
        reward_dtype: DTypeLike = ...,
        writer: "DatasetWriter | None" = None,
    ) -> None: ...
    @overload
    def __init__(
        self: "Recorder[SpecObsT, SpecActT, Any, Any]",
        env: Environment[Any, Any],
        *,
        env_spec: EnvSpec[SpecObsT, SpecActT] | None,
        reward_dtype: DTypeLike = ...,
        writer: "DatasetWriter | None" = None,
    ) -> None: ...
    def __init__(
        self,
        env: Environment[Any, Any],
        *,
        env_spec: EnvSpec[Any, Any] | None = None,
        reward_dtype: DTypeLike = np.float32,
        writer: "DatasetWriter | None" = None,
    ) -> None:
        autoreset = self._autoreset = Autoreset.of(env)
        self._runs = recording(env, env_spec, autoreset, reward_dtype, writer)
        self._missed_a_call, self._turns = False, Turns(env, autoreset)
        wrapper: Any = gymnasium.Wrapper if autoreset.single else VectorWrapper
        written: Any = type(self)
        self.__class__ = _as_wrapper(written, wrapper)
        wrapper.__init__(self, env)
        # These let `gymnasium.make(env.spec)` make it again.
        RecordConstructorArgs.__init__(
            self,
            env_spec=env_spec,
            reward_dtype=np.dtype(reward_dtype).name,
            _disable_deepcopy=True,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # pickle finds a class by its name, which is that of the class as it was written.
        cls = type(self)
        return _blank, vars(cls).get("_made_from", (cls, object)), self.__getstate__()

    def reset(
        self, *, seed: int | list[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[EnvObsT, Infos]:
        """Reset the environment. A run that had not ended is kept, as a cut one."""
        mask = self._autoreset.mask_in(options)
        if mask is None:
            self._turns.take()
        else:
            self._check_no_call_missed()
        self._missed_a_call = True
        observations, infos = self.env.reset(seed=seed, options=options)
        self._turns.keep()
        self._runs.reset(observations, infos, mask)
        self._missed_a_call = False
        return observations, infos

    def step(self, action: EnvActT | PolicyStep) -> tuple[EnvObsT, Any, Any, Any, Infos]:
        """Step the environment. Give a `PolicyStep` to have its info recorded too."""
        self._check_no_call_missed()
        action, agent_infos = split_step(action)
        self._runs.act(action)
        self._missed_a_call = True
        outcome: tuple[EnvObsT, Any, Any, Any, Infos] = self.env.step(action)
        self._turns.keep()
        self._runs.observe(outcome, agent_infos)
        self._missed_a_call = False
        return outcome

    def close(self, **kwargs: Any) -> None:
        """Close the environment. With a writer, the open runs are cut and stored first."""
        try:
            self._runs.close()
        finally:
            self.env.close(**kwargs)

    def _check_no_call_missed(self) -> None:
        if self._missed_a_call:
            raise RuntimeError(
                "The last call failed and was not recorded, so the runs cannot go on. "
                "Call reset(), with no mask. What was recorded before is kept."
            )
        if self._turns.was_taken and self._runs.started:
            raise RuntimeError(
                "Another Collector or Recorder has reset the environment, so the runs cannot go "
                "on. Call reset(), with no mask. What was recorded before is kept."
            )

    def drain(self, cut: bool = False) -> TrajectoryBatch[ObsT, ActT]:
        """Remove and return the runs that are over, by environment and then in time order.

        With `cut`, the open runs come too. Their later steps make runs with `from_reset` false.
        """
        return self._runs.drain(cut)


@functools.cache
def _as_wrapper(cls: Any, wrapper: Any) -> Any:
    """`cls` with `wrapper` as a further base, under its own name, which `env.spec` records."""
    if issubclass(cls, wrapper):
        return cls
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(cls.__name__, (cls, wrapper), {**names, "_made_from": (cls, wrapper)})


def _blank(cls: Any, wrapper: Any) -> Any:
    return object.__new__(_as_wrapper(cls, wrapper))
