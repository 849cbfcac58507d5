"""Train an image classifier, on single labels or with ReLabel."""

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

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import schedules
from common.averaging import start_average, update_average
from common.errors import require
from common.formats.splits import warn_of_shared_files
from common.inference import Inference
from common.logs import log
from common.normalize import Normalize
from common.results import join_sets
from common.run import Run
from common.script import run_script

from .augmentation import Augmentation
from .cutmix import cutmix, mixup
from .dataset import (
    Batch,
    CentreCrops,
    TrainingCrops,
    hold_out,
    in_fold,
    open_images,
    open_validation_sets,
)
from .demo import demo_data
from .formats.classes import ModelClasses
from .formats.label_maps import open_label_maps
from .label_pooling import pool_labels
from .metrics import classify, top_accuracies
from .model import (
    build_network,
    configure_batch_norm,
    count_outputs,
    init_network,
    preprocessing_of,
)
from .optimizer import build_optimizer


def train(cfg: Config) -> None:
    with Run(cfg) as run:
        crops, validation_sets = open_data(cfg)
        loader = run.loader(crops, crops.collate)
        classes = crops.files.classes

        model = run.prepare(new_model(cfg, len(classes), run.resumed), sync_bn=cfg.sync_bn)
        optimizer = build_optimizer(
            cfg.optimizer, model, cfg.momentum, cfg.weight_decay, cfg.decay_norm_bias
        )
        schedule = build_schedule(cfg, loader.steps_per_epoch, run.total_steps(loader))
        cutmix_ends = run.total_steps(loader) - cfg.cutmix_off_epochs * loader.steps_per_epoch
        if cfg.cutmix and cutmix_ends <= 0:
            log.warning("--cutmix-off-epochs covers this whole run, so CutMix is never on.")
        average = start_average(model, cfg.ema)
        run.restore(model=model, average=average, optimizer=optimizer)
        run.attach(classes=classes)
        if cfg.fold:  # prepare.py lets each teacher label the images that it has not seen
            run.attach(unseen="\n".join(crops.left_out()))

        normalize = Normalize(cfg.mean, cfg.std).to(run.device)
        inference = Inference(run.device, 64, cfg.workers, cfg.skip_unreadable)
        targets_of, cross_entropy = run.compile(make_targets), run.compile(F.cross_entropy)

        for step in run.steps(loader):
            schedules.set_lr(optimizer, schedule(step.index))
            for batch in step.micro_batches():
                images = normalize(batch.pixels + 255 * batch.light[:, None, None])
                targets = targets_of(batch, len(classes), cfg.transpose_maps, cfg.own_label)
                cuts = step.index < cutmix_ends and np.random.random() < cfg.cutmix
                if cfg.mixup and (not cuts or np.random.random() < 0.5):
                    images, targets = mixup(images, targets, cfg.mixup)
                elif cuts:
                    images, targets = cutmix(images, targets, cfg.cutmix_beta)
                with run.autocast():
                    logits = model(images)
                loss = cross_entropy(logits.float(), targets, label_smoothing=cfg.label_smoothing)
                run.backward(loss)
                run.log(loss=loss, **top_accuracies(logits, batch.labels))
            run.update(optimizer, cfg.clip_norm)
            update_average(average, model, step.index, cfg.ema)
            run.log(lr=schedule(step.index))

            if step.validates:
                with run.evaluating(average):
                    results = {
                        name: classify(lambda x: average(normalize(x)), each, inference).metrics()
                        for name, each in validation_sets.items()
                    }
                run.report(join_sets(results))


def make_targets(
    batch: Batch, classes: int, transpose_maps: bool, own_label: float = 0.0
) -> Tensor:
    """Probabilities (B, classes): the labels under each crop, or else its image's one label."""

    def single() -> Tensor:
        zeros = torch.zeros(len(batch.labels), classes, device=batch.labels.device)
        return zeros.scatter_(1, batch.labels[:, None], 1.0)

    if batch.maps is None:
        return single()
    pooled = pool_labels(batch.maps.mT if transpose_maps else batch.maps, batch.boxes, classes)
    return pooled.lerp(single(), own_label) if own_label else pooled


def open_data(cfg: Config) -> tuple[TrainingCrops, dict[str, CentreCrops]]:
    assert cfg.data is not None
    require(
        cfg.label_maps or cfg.targets != "relabel",
        f"{cfg.cfg} trains with ReLabel. Pass --label-maps, or --targets single.",
    )
    files = open_images(cfg.data, cfg.image_root, None if cfg.val_data else cfg.label_file)
    maps = None
    require(len(files.classes) >= 2, f"{cfg.data} holds one class. Training needs two or more.")
    if cfg.label_maps and cfg.targets != "single":
        maps = open_label_maps(cfg.label_maps)
        maps.match(files)

    classes, preprocessing = ModelClasses(files.classes, len(files.classes)), preprocessing_of(cfg)
    validation_sets = open_validation_sets(
        cfg.val_data, classes, preprocessing, label_file=cfg.label_file
    )
    for name, unseen in validation_sets.items():
        warn_of_shared_files(name, unseen.paths, files.full_paths())
    held = hold_out(files, cfg.val_fraction) if cfg.val_fraction else np.zeros(len(files), bool)
    if cfg.fold:
        held = in_fold(files, cfg.fold, cfg.folds)
    if held.any():
        paths = [files.path(sample) for sample in np.flatnonzero(held).tolist()]
        validation_sets["unseen"] = CentreCrops(paths, files.labels[held], preprocessing)

    augment = Augmentation(
        *(cfg.image_size, cfg.min_area, cfg.flip, cfg.color_jitter, cfg.lighting),
        *(cfg.rand_augment, cfg.rand_augment_ops, cfg.erase),
        keeps_geometry=maps is not None,
    )
    crops = TrainingCrops(files, np.flatnonzero(~held), augment, maps)
    labels = f"the label maps in {cfg.label_maps}" if maps else "single labels"
    log.info(f"Training on {len(crops):,} images of {classes.count:,} classes, with {labels}.")
    return crops, validation_sets


def new_model(cfg: Config, classes: int, resumed: bool) -> nn.Module:
    pretrained = cfg.pretrained and not resumed
    model = build_network(cfg.model, classes, cfg.image_size, pretrained, cfg.drop_path)
    configure_batch_norm(model, cfg.bn_momentum, cfg.bn_eps)
    count_outputs(model, cfg.image_size)
    known = getattr(model, "pretrained_cfg", {}) if cfg.pretrained else {}
    if not np.allclose(
        [known.get("mean", cfg.mean), known.get("std", cfg.std)], [cfg.mean, cfg.std]
    ):
        log.warning(f"{cfg.model} was trained with --mean {known['mean']} --std {known['std']}.")
    if cfg.init and not resumed:
        init_network(model, cfg.init)
    return model


def build_schedule(cfg: Config, steps_per_epoch: int, total: int) -> schedules.Schedule:
    step = schedules.exponential(cfg.lr, 0.1, every=cfg.step_epochs * steps_per_epoch)
    warmup = cfg.warmup_epochs * steps_per_epoch
    return schedules.build_schedule(cfg.schedule, cfg.lr, total, warmup, cfg.warmup_lr, step=step)


if __name__ == "__main__":
    run_script(lambda: train(load_config(Config, demo_data)))
