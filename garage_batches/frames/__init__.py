"""Frame stacks that are the same when acting and when learning from stored runs."""

from garage_batches.frames.stack import FrameStack

__all__ = ["FrameStack"]
