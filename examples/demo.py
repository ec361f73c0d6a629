"""From real episodes to returns and advantages. It needs the extras `fast` and `torch`."""

import gymnasium as gym
import numpy as np
import torch

import garage_batches as gb
from garage_batches.torch import to_numpy, to_torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def play(env_id, count):
    with gym.make(env_id) as env:
        env.action_space.seed(0)
        return gb.Collector(env, lambda _: env.action_space.sample(), seed=0).episodes(count)


def critic(observations):
    """Stands in for a value network, on arrays or tensors."""
    return -(observations**2).sum(1)


def advantages(batch, backend=None):
    values, last_values = critic(batch.observations), critic(batch.last_observations)
    return gb.gae(
        batch, values, gamma=0.99, gae_lambda=0.95, last_values=last_values, backend=backend
    )


def show(env_id):
    episodes = play(env_id, 8)
    print(f"{env_id}, random actions\n{episodes.summary()}")
    parts = episodes.split()
    print(
        f"Split in {len(parts)} and joined, it is equal:",
        gb.EpisodeBatch.concatenate(*parts) == episodes,
    )
    print("As transitions:", episodes.to_time_steps())

    on_device = to_torch(episodes, DEVICE)
    print(f"Sent to {DEVICE} and back, it is equal:", to_numpy(on_device) == episodes)
    tensor_backend = "torch" if DEVICE == "cpu" else None
    for name, batch, backend in (("numba", episodes, "numba"), (DEVICE, on_device, tensor_backend)):
        returns = gb.returns_to_go(batch, gamma=0.99, backend=backend)
        estimates = advantages(batch, backend)
        print(
            f"  {name:>5}: mean return to go {returns.mean():.3f}, mean GAE {estimates.mean():.3f}"
        )
    print()
    return episodes


def main():
    show("CartPole-v1")
    episodes = show("Pendulum-v1")
    observations = episodes.observations.copy()
    observations[417, 2] = np.nan
    try:
        episodes.evolve(observations=observations)
    except gb.BatchError as error:
        print(f"A bad batch is refused: {error}")


if __name__ == "__main__":
    main()
