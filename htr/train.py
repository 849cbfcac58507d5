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

import functools
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import numpy as np
import torch

from common import schedules
from common.averaging import averaged_copy, update_average
from common.data import Order
from common.errors import name_some, require
from common.formats.splits import warn_of_shared_files
from common.inference import Inference
from common.logs import log
from common.optimizers import decay_groups, fused_optimizer
from common.results import join_sets, name_sets
from common.run import Run
from common.script import run_script

from .alphabet import Alphabet
from .augmentation import Augmentation
from .canvas import Canvas
from .ctc import ctc_losses
from .dataset import (
    TrainingImages,
    find_too_long,
    keep_those_that_fit,
    measure_images,
    order_by_width,
    stack_by_width,
    widen_cramped,
)
from .demo import demo_data
from .direction import has_right_to_left, runs_right_to_left
from .formats.samples import Sample, open_samples, split_by_page
from .formats.transcripts import Spelling
from .layout import Layout, Size
from .model import OrigamiNet, init_weights, starting_characters
from .reader import Reader, score_readings, warn_of_unknown_characters


def train(cfg: Config) -> None:
    with Run(cfg) as run:
        images, order, validation_sets = open_data(cfg, run.attached("alphabet"))
        alphabet = images.alphabet
        loader = run.loader(images, stack_by_width, order)

        model = OrigamiNet(cfg.layout, alphabet.classes, cfg.activation_checkpointing)
        if cfg.init and not run.resumed:
            init_weights(model, alphabet, cfg)
        model = run.prepare(model, channels_last=False)  # instance norm would undo it
        average = averaged_copy(model)

        groups = decay_groups(model, cfg.decay_norm_bias)
        optimizer = fused_optimizer(cfg.optimizer, groups, cfg.weight_decay, cfg.momentum)
        schedule = build_schedule(cfg, run.total_steps(loader))
        run.restore(model=model, average=average, optimizer=optimizer)
        run.attach(alphabet=alphabet.characters, right_to_left=alphabet.right_to_left)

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
            run.update(optimizer, cfg.clip_norm)
            update_average(average, model, step.index, cfg.most_decay)
            run.log(lr=schedule(step.index))

            if step.validates:
                with run.evaluating(average):
                    results = {
                        name: score_readings(reader.read_samples(samples))
                        for name, samples in validation_sets.items()
                    }
                run.report(join_sets(results))


def build_schedule(cfg: Config, total: int) -> schedules.Schedule:
    decay = schedules.exponential(cfg.lr, 0.1 ** (2 / cfg.decay_steps), every=2)
    warmup = cfg.warmup_steps
    return schedules.build_schedule(cfg.schedule, cfg.lr, total, warmup, exponential=decay)


class TrainingData(NamedTuple):
    images: TrainingImages
    order: Order | None
    validation_sets: dict[str, list[Sample]]


def open_data(cfg: Config, resumed_alphabet: str | None = None) -> TrainingData:
    assert cfg.data is not None
    canvas, layout = Canvas.of(cfg), cfg.layout
    spelling = Spelling(cfg.normalization, cfg.delete_characters)
    reading = (cfg.image_root, cfg.keep_line_breaks, cfg.skip_unreadable, spelling)
    samples = open_samples(cfg.data, *reading)
    sets = {name: open_samples(path, *reading) for name, path in name_sets(cfg.val_data).items()}
    for name, some in sets.items():
        warn_of_shared_files(name, [one.image for one in some], (one.image for one in samples))
    if cfg.val_fraction:
        samples, sets["unseen"] = split_by_page(samples, cfg.val_fraction)
        log.info(f"{len(sets['unseen']):,} images are kept back for validation.")

    sizes = measure_images(samples, canvas)
    widened = {} if cfg.skip_too_long else widen_cramped(samples, sizes, canvas, layout)
    sizes = [widened.get(sample.image, size) for sample, size in zip(samples, sizes, strict=True)]
    kept = keep_those_that_fit(samples, sizes, canvas, layout, cfg.skip_too_long)
    samples = [samples[index] for index in kept]
    widths = np.array([canvas.padded_width(sizes[index]) for index in kept])
    alphabet = _alphabet([sample.text for sample in samples], cfg, resumed_alphabet)
    _describe(samples, alphabet, layout, (canvas.height, int(widths.max())))

    for name, some in sets.items():
        warn_of_unknown_characters(name, some, alphabet)
        if too_long := find_too_long(some, measure_images(some, canvas), canvas, layout):
            log.warning(
                f"{name} has transcripts that are too long for the network, so it cannot read "
                f"them in full: {name_some([some[index].image for index in too_long], 20)}."
            )
    order = functools.partial(order_by_width, widths, cfg.batch_size) if cfg.pad_multiple else None
    augment = Augmentation(cfg.warp, cfg.shear, cfg.blur, cfg.erase)
    images = TrainingImages(samples, alphabet, canvas, cfg.warp, augment, widened)
    return TrainingData(images, order, sets)


def _alphabet(texts: list[str], cfg: Config, resumed: str | None) -> Alphabet:
    require(any(texts), f"Every transcript in {cfg.data} is empty. Write the texts in.")
    right_to_left = runs_right_to_left(texts) if cfg.direction == "auto" else cfg.direction == "rtl"
    if any(map(has_right_to_left, texts)):
        require(
            cfg.keep_line_breaks or not cfg.layout.reads_pages,
            f"{cfg.data} has right-to-left text, which a page model must reorder line by line. "
            "Pass --keep-line-breaks.",
        )
        log.info(
            f"Lines that mix directions run as --direction {'rtl' if right_to_left else 'ltr'}."
        )
    inherited = resumed or (starting_characters(cfg) if cfg.init and cfg.keep_alphabet else "")
    return Alphabet.of(texts, right_to_left, inherited)


def _describe(samples: Sequence[Sample], alphabet: Alphabet, layout: Layout, largest: Size) -> None:
    lengths = [len(sample.text) for sample in samples]
    log.info(
        f"Training on {len(samples):,} {'pages' if layout.reads_pages else 'lines'} of "
        f"{min(lengths):,} to {max(lengths):,} characters (median {median(lengths):,.0f})."
    )
    log.info(f"The alphabet has {alphabet.classes - 1} characters: {alphabet.characters!r}")
    maps = " → ".join(f"{height} × {width}" for height, width in layout.map_sizes(largest))
    log.info(f"The map goes {maps}, which gives {layout.positions(largest):,} positions.")


if __name__ == "__main__":
    run_script(lambda: train(load_config(Config, demo_data)))
