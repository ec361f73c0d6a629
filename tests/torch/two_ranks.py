"""One of two training processes: `python -m tests.torch.two_ranks FOLDER`, with RANK set.

It trains in each of `JOBS`, and writes the batches of each epoch to FOLDER/RANK.json. The two meet
through a file there, and then talk over loopback alone.
"""

import datetime
import functools
import itertools
import json
import os
import sys
import traceback
from pathlib import Path

import torch
from torch.utils.data import ChainDataset, DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import garage_batches as gb
from garage_batches.torch import BatchDataset
from tests.builders import TIMEOUT, runs

STEPS = 33
"""Step i sees i. In batches of 4, the ranks get 17 and 16 steps, in 5 batches each."""
TAKEN = 2


def as_dict(batch):
    return {"observations": batch.observations, "task": batch.episode_infos["task"].tolist()}


def dataset(transform=None, steps=STEPS, seed=None):
    source = runs([range(steps + 1)], [TIMEOUT], episode_infos={"task": ["wipe"]})
    return BatchDataset(gb.TransitionSampler(source, seed=seed), 4, transform=transform)


def loader(data, workers=0, cls=DataLoader):
    context = "fork" if workers else None
    return cls(data, batch_size=None, num_workers=workers, multiprocessing_context=context)


def observations(batch):
    return batch["observations"] if isinstance(batch, dict) else batch.observations


def train(model, batches):
    """Each backward pass waits for the other rank's."""
    seen = []
    for batch in batches:
        model(observations(batch)[:, None]).sum().backward()
        seen.append(observations(batch).tolist())
    return seen


def rank_zeros(value):
    """As a checkpoint that rank 0 writes and both read."""
    torch.distributed.broadcast_object_list(box := [value])
    return box[0]


def plain(batches):
    return torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)), batches


def accelerated(batches, **options):
    import accelerate  # after the first data sets were made

    config = accelerate.DataLoaderConfiguration(**options)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    assert accelerator.num_processes == 2
    return accelerator.prepare(torch.nn.Linear(1, 1), batches)


def epochs(prepare, transform=None, workers=0, **options):
    model, batches = prepare(loader(dataset(transform, **options), workers))
    seen = [train(model, batches) for _ in range(3)]
    assert len(batches) == len(seen[0])
    return seen


def peeking(prepare):
    model, batches = prepare(loader(dataset()))
    if torch.distributed.get_rank() == 0:
        next(iter(batches))
    return [train(model, batches) for _ in range(3)]


def resuming(prepare, restore, transform=None, workers=0, cls=DataLoader):
    """Stop in the second epoch, and go on with new objects."""
    model, old = prepare(loader(dataset(transform), workers, cls))
    first, begun = train(model, old), train(model, itertools.islice(old, TAKEN))
    model, new = prepare(loader(dataset(transform), workers, cls))
    rest = train(model, restore(old, new) or new)
    return [first, begun + rest, train(model, new)]


def by_set_epoch(old, new):
    new.dataset.set_epoch(1, start_batch=TAKEN)


def by_datasets_state(old, new):
    old.dataset.set_epoch(1, start_batch=TAKEN)
    new.dataset.load_state_dict(rank_zeros(old.dataset.state_dict()))
    if hasattr(new, "set_epoch"):
        new.set_epoch(1)  # as a loop under Accelerate does before each epoch


def by_loaders_state(old, new):
    new.load_state_dict(rank_zeros(old.state_dict()))


def by_skipping(old, new):
    import accelerate

    new.set_epoch(1)
    return accelerate.skip_first_batches(new, TAKEN)


def wrapped():
    model, batches = accelerated(loader(ChainDataset([dataset(lambda x: x.observations, 32)])))
    return [train(model, ({"observations": x} for x in batches)) for _ in range(3)]


def fit(batches, seen, *, resume=None, save=None, set_epoch=False, **options):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def train_dataloader(self):
            if set_epoch:
                epoch, taken = divmod(self.global_step, len(batches))
                batches.dataset.set_epoch(epoch, start_batch=taken)
            return batches

        def training_step(self, batch):
            seen[self.current_epoch].append(observations(batch).tolist())
            return self.layer(observations(batch)[:, None]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        default_root_dir=sys.argv[1],
        logger=False,
        enable_progress_bar=False,
        callbacks=save and [lightning.pytorch.callbacks.ModelCheckpoint(**save)],
        **options,
    )
    trainer.fit(Model(), ckpt_path=resume)
    return rank_zeros(trainer.checkpoint_callback.best_model_path)


def lightning_epochs(transform=None, workers=0):
    fit(loader(dataset(transform), workers), seen := [[], [], []], max_epochs=3)
    return seen


def lightning_resuming(cls, workers=0, mid_epoch=False, **options):
    seen, stop = [[], [], []], {"max_epochs": 2}
    if mid_epoch:
        stop = {"max_steps": 5 + TAKEN, "save": {"every_n_train_steps": 5 + TAKEN}}
    checkpoint = fit(loader(dataset(), workers, cls), seen, **stop)
    fit(loader(dataset(), workers, cls), seen, resume=checkpoint, max_epochs=3, **options)
    return seen


job = functools.partial
stateful = job(accelerated, use_stateful_dataloader=True)
JOBS = {
    "torch": job(epochs, plain),
    "torch, transform, workers": job(epochs, plain, as_dict, 2),
    "torch, a seed for each rank": lambda: epochs(plain, seed=torch.distributed.get_rank()),
    "torch, peeking": job(peeking, plain),
    "torch, used before the ranks were known": lambda: [
        train(*plain(loader(used_early))) for _ in range(3)
    ],
    "torch, resumed before the ranks were known": lambda: [
        train(*plain(loader(dataset()))),
        train(*plain(itertools.islice(at_epoch(1), TAKEN))) + train(*plain(resumed_early)),
        train(*plain(resumed_early)),
    ],
    "torch, resumed by set_epoch": job(resuming, plain, by_set_epoch, as_dict, 2),
    "torch, resumed by state": job(resuming, plain, by_datasets_state),
    "torch, resumed by loader": job(resuming, plain, by_loaders_state, None, 2, StatefulDataLoader),
    "accelerate": job(epochs, accelerated),
    "accelerate, transform": job(epochs, accelerated, as_dict),
    "accelerate, workers": job(epochs, accelerated, None, 2),
    "accelerate, no dispatch": job(epochs, job(accelerated, dispatch_batches=False)),
    "accelerate, peeking": job(peeking, accelerated),
    "accelerate, wrapped": wrapped,
    "accelerate, resumed by set_epoch": job(resuming, accelerated, by_set_epoch, as_dict, 2),
    "accelerate, resumed by state": job(resuming, accelerated, by_datasets_state),
    "accelerate, resumed by skipping": job(resuming, accelerated, by_skipping),
    "accelerate, resumed by loader": job(resuming, stateful, by_loaders_state),
    "lightning": lightning_epochs,
    "lightning, transform, workers": job(lightning_epochs, as_dict, 2),
    "lightning, resumed between epochs": job(lightning_resuming, DataLoader),
    "lightning, resumed by set_epoch": job(lightning_resuming, DataLoader, set_epoch=True),
    "lightning, resumed in mid-epoch": job(lightning_resuming, DataLoader, 0, True, set_epoch=True),
    "lightning, resumed by loader": job(lightning_resuming, StatefulDataLoader, 2, True),
}


def at_epoch(epoch, start_batch=0):
    (data := dataset()).set_epoch(epoch, start_batch=start_batch)
    return data


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    list(used_early := dataset())
    resumed_early = at_epoch(1, TAKEN)
    torch.distributed.init_process_group(
        "gloo", (folder / "store").as_uri(), datetime.timedelta(seconds=120), 2, rank
    )
    results = {}
    for name in sys.argv[2:]:
        try:
            results[name] = JOBS[name]()
        except Exception:
            results[name] = traceback.format_exc()
            break  # the other rank may be waiting in this job
    (folder / f"{rank}.json").write_text(json.dumps(results))
