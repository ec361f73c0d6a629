"""A replay buffer for Stable-Baselines3's off-policy learners. It needs the `sb3` extra."""

from garage_batches.core.errors import require

require("stable_baselines3", "sb3")

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from garage_batches.core.arguments import fraction, positive
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.nest import Nest, leaves, map_leaves
from garage_batches.core.step_type import TERMINAL
from garage_batches.core.types import Device
from garage_batches.replay.trajectory_buffer import TrajectoryBuffer
from garage_batches.sampling.sampler import Sampler
from garage_batches.sampling.transitions import TransitionSampler
from garage_batches.sampling.windows import WindowSampler

__all__ = ["ReplayBuffer"]


class ReplayBuffer(buffers.ReplayBuffer):
    """A `replay_buffer_class` for SAC, TD3 and DQN that keeps its steps in a `TrajectoryBuffer`.

    It takes plain and Dict observations, and stores each once. A reset in mid-episode, as a second
    `learn` makes, cuts the run. The first six arguments come from the learner, and the others from
    its `replay_buffer_kwargs`.

    Args:
        buffer_size: The most observations to hold. T steps of an episode take T + 1.
        observation_space: That of one environment.
        action_space: Likewise.
        device: Where samples arrive. The steps are kept on the host.
        n_envs: The number of environments.
        optimize_memory_usage: Must be false, as there is no second copy to save.
        handle_timeout_termination: If false, a time-out is sampled as a termination.
        n_steps: The most steps that a transition spans.
        gamma: The learner's discount, which `n_steps` above 1 needs.

    Attributes:
        trajectories: The steps, as the learner gave them: Box actions scaled to [-1, 1], and
            nothing normalised. So the float Boxes in its spec have no bounds.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: Device = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
    ) -> None:
        if optimize_memory_usage:
            raise ValueError(
                "This buffer always stores each observation once. Leave optimize_memory_usage off."
            )
        if positive("n_steps", n_steps) > 1 and gamma is None:
            raise ValueError(
                f"n_steps={n_steps} needs the learner's gamma beside it, in replay_buffer_kwargs."
            )
        # The parent's constructor would allocate arrays of its own.
        size = max(positive("buffer_size", buffer_size) // positive("n_envs", n_envs), 1)
        where = "auto" if device == "auto" else torch.device(device)
        buffers.BaseBuffer.__init__(self, size, observation_space, action_space, where, n_envs)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps, self.gamma = n_steps, 1.0 if gamma is None else fraction("gamma", gamma)
        self.reset()

    def reset(self) -> None:
        """Forget every step."""
        super().reset()
        action_space = self.action_space
        if isinstance(action_space, spaces.Box):
            dtype: Any = self._maybe_cast_dtype(action_space.dtype)
            action_space = spaces.Box(-np.inf, np.inf, action_space.shape, dtype)
        self.trajectories: TrajectoryBuffer[Any, Any, NDArray[Any]] = TrajectoryBuffer(
            EnvSpec(_unbounded(self.observation_space), action_space),
            (self.buffer_size + 1) * self.n_envs,
            num_envs=self.n_envs,
            autoreset_mode=AutoresetMode.DISABLED,
        )
        self._reached: Nest = None
        self._ended = np.ones(self.n_envs, bool)
        seed = np.random.randint(2**31)  # noqa: NPY002, as the learner's seed sets this stream
        self._sampler: Sampler[Any]
        if self.n_steps == 1:
            self._sampler = TransitionSampler(self.trajectories, seed=seed, device="cpu")
        else:  # windows, because VecNormalize clips each reward before they are summed
            first, last = [0], [self.n_steps - 1]
            offsets = {"observations": first, "actions": first, "rewards": [*range(self.n_steps)]}
            offsets |= {"next_observations": last, "step_types": last}
            self._sampler = WindowSampler(
                self.trajectories, offsets=offsets, padding="repeat", seed=seed, device="cpu"
            )

    def size(self) -> int:
        """The number of steps held for each environment, rounded up."""
        return -(-self.trajectories.num_steps // self.n_envs)

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: NDArray[Any],
        reward: NDArray[Any],
        done: NDArray[Any],
        infos: list[dict[str, Any]],
    ) -> None:
        """Take one step of each environment. At an end, `next_obs` has the final observation."""
        spec = self.trajectories.env_spec
        obs, next_obs = (self._shaped(spec._observation_leaves, x) for x in (obs, next_obs))
        if self._reached is None:
            self.trajectories.start(obs)
        elif (restarted := self._ended | _differ(obs, self._reached)).any():
            self.trajectories.start(obs, mask=restarted)
        self._reached = None  # so that after a refusal the next step begins a new run
        ended = np.array(done, bool).reshape(self.n_envs)
        timed_out = ended & [bool(info.get("TimeLimit.truncated")) for info in infos]
        actions, rewards = self._shaped((spec._action_leaves, spec._reward_leaf), (action, reward))
        self.trajectories.add(actions, next_obs, rewards, ended & ~timed_out, timed_out)
        self._reached, self._ended = map_leaves(np.array, next_obs), ended
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or not self.pos

    def _shaped(self, specs: Nest, nest: Nest) -> Nest:
        """Values without the axis of 1 that Stable-Baselines3 may give a scalar."""

        def shape(leaf: Any, x: Any) -> Any:
            fits = np.size(x) == self.n_envs and not leaf.shape
            return np.reshape(x, self.n_envs) if fits else x

        return map_leaves(shape, specs, nest)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Draw transitions uniformly, in the learner's form, and normalised by `env` if given."""
        batch, discounts = self._sampler.sample(batch_size), None
        rewards = self._normalize_reward(batch.rewards.numpy().reshape(batch_size, -1), env)
        if self.n_steps > 1:
            taken = batch.valids["rewards"].numpy()
            powers = np.float32(self.gamma) ** np.arange(self.n_steps + 1, dtype=np.float32)
            rewards = (np.where(taken, rewards, 0) * powers[:-1]).sum(1, keepdims=True)
            discounts = self.to_torch(powers[taken.sum(1, keepdims=True)], copy=False)
        types = batch.step_types.numpy().reshape(batch_size, 1)
        dones = types == TERMINAL if self.handle_timeout_termination else types >= TERMINAL
        is_dict = isinstance(self.observation_space, spaces.Dict)
        samples: Any = DictReplayBufferSamples if is_dict else ReplayBufferSamples
        return samples(
            observations=self._observations(batch.observations, env),
            actions=batch.actions.reshape(batch_size, self.action_dim).to(self.device),
            next_observations=self._observations(batch.next_observations, env),
            dones=self.to_torch(dones.astype(np.float32), copy=False),
            rewards=self.to_torch(rewards, copy=False),
            discounts=discounts,
        )

    def _observations(self, nest: Nest, env: VecNormalize | None) -> Any:
        shapes: Any = self.obs_shape
        if not isinstance(nest, dict):
            plain: Any = self._normalize_obs(nest.numpy().reshape(len(nest), *shapes), env)
            return self.to_torch(plain, copy=False)
        members: Any = {key: x.numpy().reshape(len(x), *shapes[key]) for key, x in nest.items()}
        members = self._normalize_obs(members, env)
        return {key: self.to_torch(x, copy=False) for key, x in members.items()}


def _unbounded(space: spaces.Space[Any]) -> spaces.Space[Any]:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _unbounded(member)) for key, member in space.items()])
    dtype: Any = space.dtype
    if isinstance(space, spaces.Box) and dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, space.shape, dtype)
    return space


def _differ(nest: Nest, other: Nest) -> NDArray[np.bool_]:
    """For each environment, whether its observations differ."""
    unequal = map_leaves(lambda x, y: np.not_equal(x, y).reshape(len(y), -1).any(1), nest, other)
    differ: NDArray[np.bool_] = np.any([x for _, x in leaves(unequal)], 0)
    return differ
