"""Train OrigamiNet to read pages or lines."""

import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

if __spec__ is None:  # started by path
    script = Path(__file__).resolve()
    sys.path[0] = str(script.parents[1])
    __spec__ = ModuleSpec(f"{script.parent.name}.{script.stem}", None)

from common.config import answer_help, load_config

from .options import Config

if __name__ == "__main__":
    answer_help(Config)  # before the slow imports

import torch

from common import schedules
from common.inference import Inference
from common.results import join_sets
from common.run import Run
from common.script import run_script

from .averaging import averaged_copy, update_average
from .ctc import ctc_losses
from .dataset import stack_by_width
from .demo import demo_data
from .model import init_weights
from .origami import OrigamiNet
from .reader import Reader, score_readings
from .training_data import open_data


def train(cfg: Config) -> None:
    with Run(cfg) as run:
        images, order, validation_sets = open_data(cfg)
        alphabet = images.alphabet
        loader = run.loader(images, stack_by_width, order)

        model = OrigamiNet(cfg.layout, alphabet.classes, cfg.activation_checkpointing)
        if cfg.init and not run.resumed:
            init_weights(model, alphabet, cfg)
        model = run.prepare(model, channels_last=False)  # instance norm would undo it
        average = averaged_copy(model)

        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        schedule = build_schedule(cfg, run.total_steps(loader))
        run.restore(model=model, average=average, optimizer=optimizer)
        run.attach(alphabet=alphabet.characters)

        inference = Inference(run.device, 16, cfg.workers, cfg.skip_unreadable)
        reader = Reader(average, alphabet, images.canvas, inference)
        losses_of = run.compile(ctc_losses)

        for step in run.steps(loader):
            schedules.set_lr(optimizer, schedule(step.index))
            for stacks in step.micro_batches():  # one stack, unless the lines' widths differ
                with run.autocast():
                    losses = [losses_of(model(s.images()), s.targets, s.lengths) for s in stacks]
                loss = torch.cat(losses).mean()
                run.backward(loss)
                run.log(loss=loss)
            run.update(optimizer)
            update_average(average, model, step.index, cfg.average_decay)
            run.log(lr=schedule(step.index))

            if step.validates:
                with run.evaluating(average):
                    results = {
                        name: score_readings(reader.read_samples(samples))
                        for name, samples in validation_sets.items()
                    }
                run.report(join_sets(results))


def build_schedule(cfg: Config, total: int) -> schedules.Schedule:
    warmup = schedules.warmup_steps(cfg.warmup_steps, total)
    falling = {
        "exponential": schedules.exponential(cfg.lr, 0.1 ** (2 / cfg.decay_steps), every=2),
        "cosine": schedules.cosine(cfg.lr, total, start=warmup),
    }
    return schedules.with_warmup(falling[cfg.schedule], warmup)


if __name__ == "__main__":
    run_script(lambda: train(load_config(Config, demo_data)))
