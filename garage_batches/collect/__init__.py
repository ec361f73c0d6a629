"""From environments and policies to batches."""

from garage_batches.collect.builder import SegmentBuilder
from garage_batches.collect.collector import Collector
from garage_batches.collect.policy import PolicyStep
from garage_batches.collect.recorder import Recorder

__all__ = ["Collector", "PolicyStep", "Recorder", "SegmentBuilder"]
