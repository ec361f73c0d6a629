"""The manual's adapter for lerobot's policies, against lerobot's own data set and policies."""

import numpy as np
import pytest
import torch

import garage_batches as gb
from tests.lerobot import reference
from tests.test_docs import ROOT, run_page

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def page():
    run_page(ROOT / "docs/reference/robots.md", names := {})
    return names


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two episodes from lerobot's own writer. Each action is the state's first two entries."""
    rng = np.random.default_rng(0)
    camera = {"dtype": "image", "shape": (32, 48, 3), "names": ["height", "width", "channels"]}
    features = {
        "observation.images.top": camera,
        "observation.state": {"dtype": "float32", "shape": (3,), "names": None},
        "action": {"dtype": "float32", "shape": (2,), "names": None},
    }

    def steps(length, start, task):
        for state in np.float32(start + rng.normal(0, 0.1, (length, 3))):
            frame = rng.integers(0, 256, (32, 48, 3), np.uint8)
            yield dict(zip(features, (frame, state, state[:2]), strict=True), task=task)

    episodes = [steps(12, 50, "Push."), steps(9, 70, "Pull.")]
    return reference.record(tmp_path_factory.mktemp("sets") / "set", features, episodes)


def config_of(name):
    from lerobot.policies.factory import make_policy_config

    act = {"dim_model": 16, "n_heads": 2, "dim_feedforward": 16, "n_encoder_layers": 1}
    act |= {"chunk_size": 4, "n_action_steps": 4, "use_vae": False, "optimizer_lr": 0.01}
    options = act if name == "act" else {}
    return make_policy_config(name, device="cpu", pretrained_backbone_weights=None, **options)


def test_features_and_statistics_are_lerobots(page, folder):
    from lerobot.utils.constants import IMAGENET_STATS
    from lerobot.utils.feature_utils import dataset_to_policy_features

    config, dataset, theirs = config_of("act"), gb.Dataset(folder), reference.load(folder)
    stats = page["describe"](config, dataset.env_spec, dataset)
    features = dataset_to_policy_features(theirs.meta.features)
    assert config.input_features | config.output_features == features
    for name in ("mean", "std"):
        np.testing.assert_allclose(stats["observation.images.top"][name], IMAGENET_STATS[name])
    for key in ("observation.state", "action"):
        for name in ("mean", "std", "min", "max"):
            np.testing.assert_allclose(stats[key][name], theirs.meta.stats[key][name], rtol=1e-4)
        # lerobot's own quantiles are averages of each episode's.
        expected = np.quantile(reference.column(theirs, key).astype(float), [0.01, 0.99], axis=0)
        np.testing.assert_allclose(torch.stack([stats[key]["q01"], stats[key]["q99"]]), expected)


@pytest.mark.parametrize("name", ["act", "diffusion"])
def test_batches_are_lerobots(page, folder, name):
    from lerobot.datasets.factory import resolve_delta_timestamps

    config = config_of(name)
    seconds = resolve_delta_timestamps(config, reference.load(folder).meta)
    theirs = reference.load(folder, {k: [round(10 * t) for t in x] for k, x in seconds.items()})
    expected = torch.utils.data.default_collate([theirs[row] for row in range(21)])
    windows = page["windows_for"](config, gb.Dataset(folder))[:].to("cpu")
    batch = page["to_lerobot"](config, windows)
    assert batch.pop("task") == expected["task"]
    assert set(batch) == {key for key in expected if key.startswith(("observation", "action"))}
    torch.testing.assert_close(batch, {key: expected[key] for key in batch})


def test_act_learns_and_acts_in_the_data_sets_units(page, folder):
    torch.manual_seed(0)
    config, dataset = config_of("act"), gb.Dataset(folder)
    policy, preprocess, postprocess = page["train"](config, dataset, 40)
    batch = page["to_lerobot"](config, page["windows_for"](config, dataset)[[0, 12]].to("cpu"))
    seen = {key: batch[key] for key in config.input_features}
    actions = postprocess(policy.select_action(preprocess(seen)))
    np.testing.assert_allclose(actions, [[50, 50], [70, 70]], atol=4)


def test_a_mixture_of_relative_chunks_feeds_act(page, folder):
    def relative(windows):
        return windows.evolve(actions=windows.actions - windows.observations["state"][..., :2])

    config, dataset = config_of("act"), gb.Dataset(folder)
    members = [page["windows_for"](config, x).map(relative) for x in (dataset[:1], dataset[1:])]
    mixture = gb.Mixture(members, [1, 1], seed=0)
    stats = page["describe"](config, mixture[0].env_spec, mixture)
    assert (abs(stats["action"]["mean"]) < 0.1).all() and (stats["action"]["std"] < 0.2).all()
    preprocess, _ = page["make_pre_post_processors"](config, dataset_stats=stats)
    batch = preprocess(page["to_lerobot"](config, mixture.sample(64).to("cpu")))
    assert batch["task"] == ["Push."] * 32 + ["Pull."] * 32
    assert 0.7 < batch["action"][~batch["action_is_pad"]].std() < 1.3
    assert page["get_policy_class"]("act")(config)(batch)[0].isfinite()
