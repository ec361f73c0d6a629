"""Writes files beside it, with d3rlpy 2.8.1, imitation 1.0.1, mani_skill 3.0.1 and robomimic 0.3.0.

Each library's own recorder is given two episodes, which see 0, 1, 2, 3 and 10, 11, 12. An action
is its state plus a half, and a reward is its state plus 1. The first episode meets a time limit of
3 steps, and the second terminates. The simulators need a GPU, so a counter stands in for them.
"""

import argparse
import importlib
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import d3rlpy
import gymnasium
import h5py
import numpy as np
import torch
from imitation.data import serialize, types
from mani_skill.utils.wrappers import RecordEpisode

# Only robomimic's networks use torchvision.
for name in ("", ".models", ".transforms", ".transforms.functional"):
    sys.modules[f"torchvision{name}"] = mock.MagicMock()
dataset_states_to_obs = importlib.import_module("robomimic.scripts.dataset_states_to_obs")

HERE = Path(__file__).parent
STATES = [np.float32([0, 1, 2, 3])[:, None], np.float32([10, 11, 12])[:, None]]
SEEN = np.concatenate([states[:-1] for states in STATES])


def write_d3rlpy():
    flags = {"terminals": SEEN[:, 0] == 11, "timeouts": SEEN[:, 0] == 2}
    dataset = d3rlpy.dataset.MDPDataset([SEEN, -SEEN], SEEN + 0.5, SEEN + 1, **flags)
    with (HERE / "d3rlpy.h5").open("w+b") as file:
        dataset.dump(file)


def write_imitation():
    """The infos are those of Stable-Baselines3's vector environments, with a Monitor."""
    runs = []
    for states in STATES:
        infos = [{"TimeLimit.truncated": bool(state == 3)} for state in states[1:, 0]]
        infos[0]["phase"] = "reach"
        infos[-1] |= {"episode": {"l": len(infos)}, "terminal_observation": states[-1]}
        seen = states[:-1]
        runs.append(
            types.TrajectoryWithRew(states, seen + 0.5, np.array(infos), True, seen[:, 0] + 1)
        )
    serialize.save(HERE / "imitation_monitor", runs)


class ManiSkillCounter(gymnasium.Env):
    """It also terminates at the state 1, after which the recording goes on."""

    num_envs, control_mode, max_episode_steps = 1, "pd_joint_pos", 3
    single_action_space = action_space = gymnasium.spaces.Box(0, 20, (1,))
    spec = gymnasium.envs.registration.EnvSpec("Count-v1")

    def reset(self, seed=None, options=None):
        self._episode_seed, self.state = [seed], torch.tensor([[float(seed)]])
        return {"agent": {"qpos": self.state}}, {"reconfigure": False}

    def step(self, action):
        self.state = self.state + 1
        at = self.state[0]
        success = (at == 1) | (at == 12)
        return {"agent": {"qpos": self.state}}, at, success, at == 3, {"success": success}

    def get_state_dict(self):
        return {"actors": {"cube": -self.state}}


def write_maniskill():
    env = RecordEpisode(ManiSkillCounter(), HERE, trajectory_name="maniskill", save_video=False)
    for states in STATES:
        env.reset(seed=int(states[0, 0]))
        for state in states[:-1]:
            env.step(torch.tensor(state[None] + 0.5))
    env.close()


class RobomimicCounter(dataset_states_to_obs.EnvBase):
    """It is a success from the second step of an episode on."""

    def __init__(self):
        self.state = None

    def reset(self):
        pass

    def reset_to(self, state):
        self.state = state["states"]
        return {"position": self.state}

    def step(self, action):
        return self.reset_to({"states": self.state + 1}), None, None, None

    def get_reward(self):
        return self.state[0]

    def is_success(self):
        return {"task": self.state[0] % 10 > 1}

    def serialize(self):
        return {"env_name": "Count", "type": 2, "env_kwargs": {"control_freq": 20}}


def write_robomimic(name, exclude_next_obs):
    RobomimicCounter.__abstractmethods__ = frozenset()
    env = RobomimicCounter()
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(raw := Path(folder, "raw.hdf5"), "w") as file:
            for i, states in enumerate(STATES):
                file[f"data/demo_{i}/states"] = states[:-1]
                file[f"data/demo_{i}/actions"] = states[:-1] + 0.5
                file[f"data/demo_{i}"].attrs["num_samples"] = len(states) - 1
            file["data"].attrs["env_args"] = json.dumps(env.serialize())
        dataset_states_to_obs.FileUtils.create_hdf5_filter_key(raw, ["demo_1"], "valid")
        unset = "n shaped camera_names camera_height camera_width copy_rewards copy_dones compress"
        arguments = argparse.Namespace(
            dataset=raw,
            output_name=HERE.absolute() / name,
            done_mode=2,
            exclude_next_obs=exclude_next_obs,
            **dict.fromkeys(unset.split()),
        )
        utils = dataset_states_to_obs.EnvUtils
        with mock.patch.object(utils, "create_env_for_data_processing", return_value=env):
            dataset_states_to_obs.dataset_states_to_obs(arguments)


write_d3rlpy()
write_imitation()
write_maniskill()
write_robomimic("robomimic.hdf5", exclude_next_obs=False)
write_robomimic("robomimic_no_next.hdf5", exclude_next_obs=True)
