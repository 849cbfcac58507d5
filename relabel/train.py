"""Train an image classifier, on single labels or with ReLabel."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import schedules
from common.averaging import start_average, update_average
from common.colors import Normalize
from common.config import load_config
from common.inference import Inference
from common.logs import log
from common.metrics import Metrics, join_sets
from common.optimizers import fused_optimizer, parameter_groups
from common.run import Run
from common.script import run_script
from common.weights import settle

from .augmentation import recolor
from .cutmix import cutmix, mixup
from .dataset import Batch, open_data
from .demo import demo_data
from .formats.label_files import has_labels
from .label_pooling import pool_labels, whole_images
from .metrics import classify, top_accuracies
from .optimizer import AdamP
from .options import Config
from .weights import encoder_of, new_model, scaling_of_init


def train(cfg: Config) -> None:
    with Run(cfg := settle(cfg, scaling_of_init)) as run:
        crops, validation_sets = open_data(cfg, run.attached("classes"))
        loader = run.loader(crops, crops.collate)
        classes, is_labelled = crops.files.classes, has_labels(crops.files)
        run.check_classes("classes", classes)

        model = run.prepare(
            new_model(cfg, len(classes), run.resumed),
            sync_bn=cfg.sync_bn,
            recompute=cfg.activation_checkpointing,
        )
        encoder_of(model).tune(cfg.tune)
        scales = encoder_of(model).rate_scales(cfg.layer_decay)
        optimizer = build_optimizer(cfg, parameter_groups(model, cfg.decay_norm_bias, scales))
        schedule = build_schedule(cfg, loader.steps_per_epoch, run.total_steps(loader))
        cutmix_ends = run.total_steps(loader) - cfg.cutmix_off_epochs * loader.steps_per_epoch
        if cfg.cutmix and cutmix_ends <= 0:
            log.warning("--cutmix-off-epochs covers this whole run, so CutMix is never on.")
        average = start_average(model, cfg.ema)
        run.restore(model=model, average=average, optimizer=optimizer)
        run.fingerprint_network(torch.empty(1, 3, cfg.input_size, cfg.input_size))
        run.attach(classes=classes)
        run.note_files(len(crops), crops.file)
        if cfg.fold:  # prepare.py lets each teacher label the images that it has not seen
            run.attach(unseen="\n".join(crops.left_out()))

        normalize = Normalize(*cfg.scaling).to(run.device)
        inference = Inference(run.device, 64, cfg.workers, cfg.skip_unreadable)
        targets_of, cross_entropy = run.compile(make_targets), run.compile(F.cross_entropy)

        def validate() -> Metrics:
            with run.evaluating(average):
                results = {
                    name: classify(lambda x: average(normalize(x)), each, inference).metrics()
                    for name, each in validation_sets.items()
                }
            return join_sets(results)

        if run.validates_start:
            run.report_untrained(validate())

        for step in run.steps(loader):
            schedules.set_lr(optimizer, schedule(step.index))
            for batch in step.micro_batches():
                images = normalize(recolor(batch.pixels, batch.jitter, batch.light))
                targets = targets_of(cfg, batch, len(classes))
                cuts = step.index < cutmix_ends and np.random.random() < cfg.cutmix
                if cfg.mixup and (not cuts or np.random.random() < 0.5):
                    images, targets = mixup(images, targets, cfg.mixup)
                elif cuts:
                    images, targets = cutmix(images, targets, cfg.cutmix_beta)
                with run.autocast():
                    logits = model(images)
                loss = cross_entropy(logits.float(), targets, label_smoothing=cfg.label_smoothing)
                run.backward(loss)
                labels = batch.labels if is_labelled else targets.argmax(1)
                run.log(loss=loss, **top_accuracies(logits, labels))
            run.update(optimizer, cfg.clip_norm)
            update_average(average, model, step.index, cfg.ema)
            run.log(lr=schedule(step.index))

            if step.validates:
                run.report(validate())


def make_targets(cfg: Config, batch: Batch, classes: int) -> Tensor:
    """Probabilities (B, classes): the labels under each crop, or else its image's one label."""

    def one_hot(labels: Tensor) -> Tensor:
        return torch.zeros(len(labels), classes, device=labels.device).scatter_(
            1, labels[:, None], 1.0
        )

    if batch.maps is None:
        return one_hot(batch.labels)
    maps = batch.maps.mT if cfg.transpose_maps else batch.maps
    pooled = pool_labels(maps, batch.boxes if cfg.localized else whole_images(maps), classes)
    pooled = pooled if cfg.multi_label else one_hot(pooled.argmax(1))
    return pooled.lerp(one_hot(batch.labels), cfg.own_label) if cfg.own_label else pooled


def build_optimizer(cfg: Config, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    betas = (cfg.momentum, 0.999)
    if cfg.optimizer == "adamp":
        return AdamP(groups, betas, cfg.weight_decay)
    return fused_optimizer(
        cfg.optimizer, groups, cfg.weight_decay, cfg.momentum, betas, nesterov=cfg.momentum > 0
    )


def build_schedule(cfg: Config, steps_per_epoch: int, total: int) -> schedules.Schedule:
    step = schedules.exponential(cfg.lr, 0.1, every=cfg.step_epochs * steps_per_epoch)
    warmup = cfg.warmup_epochs * steps_per_epoch
    return schedules.build_schedule(cfg.schedule, cfg.lr, total, warmup, cfg.warmup_lr, step=step)


if __name__ == "__main__":
    run_script(lambda: train(load_config(Config, demo_data)))
