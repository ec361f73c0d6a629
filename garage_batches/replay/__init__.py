"""Replay buffers, their ring and their checkpoints."""
