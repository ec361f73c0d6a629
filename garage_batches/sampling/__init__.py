"""What learners train on: minibatches, transitions, windows and replay."""

from garage_batches.sampling.flattening import flatten
from garage_batches.sampling.normalizer import Normalizer
from garage_batches.sampling.passes import minibatches, sequence_minibatches
from garage_batches.sampling.relabelling import relabel_goals
from garage_batches.sampling.replay import ReplayBuffer
from garage_batches.sampling.splitting import train_val_split
from garage_batches.sampling.transitions import TransitionSampler, n_step
from garage_batches.sampling.window_batch import WindowBatch
from garage_batches.sampling.window_sampler import WindowSampler

__all__ = [
    "Normalizer",
    "ReplayBuffer",
    "TransitionSampler",
    "WindowBatch",
    "WindowSampler",
    "flatten",
    "minibatches",
    "n_step",
    "relabel_goals",
    "sequence_minibatches",
    "train_val_split",
]
