"""What learners train on: minibatches, transitions, windows and replay."""

from garage_batches.sampling.passes import minibatches, sequence_minibatches

__all__ = ["minibatches", "sequence_minibatches"]
