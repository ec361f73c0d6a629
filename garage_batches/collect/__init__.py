"""From environments and policies to batches, and the replay buffer."""
