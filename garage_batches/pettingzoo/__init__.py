"""Several agents: PettingZoo's parallel environments as gymnasium's, and each agent's own runs."""

from garage_batches.pettingzoo.joint import JointEnv
from garage_batches.pettingzoo.lives import by_agent

__all__ = ["JointEnv", "by_agent"]
