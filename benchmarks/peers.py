"""Other libraries' GAE, each ready to call on data in the layout that suits it best."""

import numpy as np
import torch
from torchrl.objectives.value import functional


def torchrl_gae(
    rewards, values, next_values, terminated, truncated, gamma, gae_lambda, device=None
):
    """TorchRL's loop and its vectorised form, from [N, T] arrays."""
    arrays = (values, next_values, rewards, terminated | truncated, terminated)
    tensors = [torch.tensor(x, device=device)[..., None] for x in arrays]
    constants = torch.tensor(gamma, device=device), torch.tensor(gae_lambda, device=device)
    return [
        lambda estimate=estimate: estimate(*constants, *tensors)[0]
        for estimate in (
            functional.generalized_advantage_estimate,
            functional.vec_generalized_advantage_estimate,
        )
    ]


def rlox_gae(rewards, values, next_values, terminated, truncated, gamma, gae_lambda):
    """rlox has one done flag, and no bootstrap at a time-out."""
    import rlox  # only here, since the GPU benchmark runs without it

    flat = [x.ravel() for x in (rewards, values, (terminated | truncated).astype(np.float32))]
    last, length = next_values[:, -1].copy(), rewards.shape[1]
    return lambda: rlox.compute_gae_batched_f32(*flat, last, length, gamma, gae_lambda)[0]


def loop_gae(rewards, values, next_values, terminated, truncated, gamma, gae_lambda):
    """A numpy loop over time on [T, N] arrays, in the manner of Stable-Baselines3."""
    goes_on = (~(terminated | truncated)).astype(np.float32)
    rewards, values, next_values, goes_on = (
        x.T.copy() for x in (rewards, values, next_values, goes_on)
    )

    def loop():
        advantages, carry = np.empty_like(rewards), 0
        for t in reversed(range(len(rewards))):
            delta = rewards[t] + gamma * next_values[t] * goes_on[t] - values[t]
            advantages[t] = carry = delta + gamma * gae_lambda * goes_on[t] * carry
        return advantages

    return loop
