"""Train a multi-attentional deepfake detector, or one of the networks that pretrain it."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common import schedules
from common.averaging import start_average, update_average
from common.config import load_config
from common.data import StepLoader
from common.distributed import world_size
from common.errors import require
from common.inference import Inference
from common.logs import log
from common.metrics import Metrics, join_sets
from common.optimizers import freeze, fused_optimizer, parameter_groups
from common.run import Run
from common.script import run_script
from common.weights import settle

from . import agda
from .augmentation import Augmentation
from .dataset import (
    BlendedPairs,
    EvenMix,
    TrainingFrames,
    class_names,
    collate_pairs,
    first_crop,
    open_data,
    samples_for_verdicts,
)
from .demo import demo_data
from .formats.catalogue import Catalogue, CropSettings
from .metrics import fit_grounds, know_faces, score
from .model import MultiAttentionNetwork, Network, build_normalize
from .options import Config
from .weights import build_network, encoder_of, groups_of, init_network


def train(cfg: Config) -> None:
    with Run(cfg := settle(cfg)) as run:
        videos, validation_sets = open_data(cfg)
        classes = class_names(videos, cfg.classes)
        loader = _build_loader(run, cfg, videos, classes)
        run.check_classes("classes", classes)

        model = build_network(cfg)
        if not run.resumed:
            init_network(model, cfg.backbone, cfg.pretrained, cfg.init)
        if isinstance(model, MultiAttentionNetwork):
            shallow, deep, _ = model.taps
            log.info(f"The textures come from {shallow}, and the attention from {deep}.")
        model = run.prepare(model, sync_bn=cfg.sync_bn, recompute=cfg.activation_checkpointing)
        encoder_of(model).tune(cfg.tune)
        freeze(groups_of(model), cfg.freeze)
        average = start_average(model, cfg.ema)
        scales = encoder_of(model).rate_scales(cfg.layer_decay)
        groups = parameter_groups(model, cfg.decay_norm_bias, scales, only_trained=True)
        optimizer = fused_optimizer(
            cfg.optimizer, groups, cfg.weight_decay, cfg.betas[0], cfg.betas
        )
        schedule = build_schedule(cfg, loader.steps_per_epoch, run.total_steps(loader))
        run.restore(model=model, average=average, optimizer=optimizer)
        run.fingerprint_network(torch.empty(1, 3, cfg.input_size, cfg.input_size))
        methods = [*videos.methods, "self-blended"] if cfg.self_blend else videos.methods
        run.attach(classes=classes, crops=videos.crops, methods=methods)
        run.note_files(len(videos.entries), lambda number: first_crop(videos, number))

        normalize = build_normalize().to(run.device)
        inference = Inference(run.device, 32, cfg.workers, cfg.skip_unreadable)
        training_loss = _TrainingLoss(model, cfg, run.compile)

        samples = samples_for_verdicts(cfg, videos, validation_sets)
        run.attach(grounds=run.attached("grounds"))

        def validate(done: int) -> Metrics:
            with run.evaluating(average):
                known = know_faces(average, samples, inference) if samples else None
                scored = {
                    n: score(average, s, inference, known) for n, s in validation_sets.items()
                }
            metrics = join_sets({name: one.summary() for name, one in scored.items()})
            if known:
                grounds = fit_grounds(known, scored.values())
                run.attach(grounds=grounds.stored() | {"step": done})
                metrics["threshold"] = grounds.threshold
            return metrics

        if run.validates_start and cfg.init:  # else its head is new
            run.report_untrained(validate(0))

        for step in run.steps(loader):
            schedules.set_lr(optimizer, schedule(step.index))
            if isinstance(model, MultiAttentionNetwork):
                model.independence.alpha.fill_(cfg.alpha * cfg.alpha_decay**step.epoch)
                run.log(alpha=model.independence.alpha)
            for pixels, labels in step.micro_batches():
                with run.autocast():
                    loss, terms, logits = training_loss(normalize(pixels), labels)
                run.backward(loss)
                run.log(loss=loss, **terms, accuracy=(logits.argmax(1) == labels).float().mean())
            run.update(optimizer, cfg.clip_norm)
            update_average(average, model, step.index, cfg.ema)
            run.log(lr=schedule(step.index))

            if step.validates:
                run.report(validate(step.index + 1))


class _TrainingLoss:
    """Gives the weighted loss, its terms for the log, and the logits."""

    def __init__(self, model: Network, cfg: Config, compiled: Callable[[Any], Any]) -> None:
        self.model, self.cfg = model, cfg
        self.cross_entropy, self.match_loss = compiled(F.cross_entropy), compiled(agda.match_loss)
        if isinstance(model, MultiAttentionNetwork):
            self.independence = compiled(model.independence)

    def __call__(self, images: Tensor, labels: Tensor) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        model, cfg = self.model, self.cfg
        if not isinstance(model, MultiAttentionNetwork):
            class_loss = self.cross_entropy(logits := model(images), labels)
            return cfg.class_weight * class_loss, {"class_loss": class_loss}, logits

        first = model(images, details=True)
        class_loss = self.cross_entropy(first.logits, labels)
        independence_loss = self.independence(first.regional, labels)
        loss = cfg.class_weight * class_loss + cfg.independence_weight * independence_loss
        terms = {"class_loss": class_loss, "independence_loss": independence_loss}
        if cfg.augmented_weight:
            degraded, drawn = agda.augment(images, first.attention, cfg.agda, agda.Settings.of(cfg))
            second = model(degraded, details=True)
            model.independence.move_centres(second.regional.detach(), labels)
            augmented_loss = self.cross_entropy(second.logits, labels)
            match_loss = self.match_loss(first.regional, second.regional, drawn)
            loss = loss + cfg.augmented_weight * augmented_loss + cfg.match_weight * match_loss
            terms |= {"augmented_loss": augmented_loss, "match_loss": match_loss}
        return loss, terms, first.logits


def _build_loader(run: Run, cfg: Config, videos: Catalogue, classes: list[str]) -> StepLoader:
    augmentation = Augmentation(cfg.augmentation, cfg.shift, cfg.zoom, cfg.degrade)
    size, count, stride = cfg.input_size, cfg.frames_per_video, cfg.frame_stride
    sets = [
        TrainingFrames(part, classes, size, count, stride, augmentation, cfg.centre_crop)
        for part in videos.parts or [videos]
    ]
    if not cfg.self_blend:
        return run.loader(EvenMix(sets))
    require(
        run.micro_batch_size % 2 == 0,
        "--self-blend keeps a crop and its blend together. Make --batch-size a multiple of "
        f"{2 * world_size() * cfg.accumulate}.",
    )
    crops = CropSettings(**videos.crops or {"size": cfg.input_size})
    scale = crops.scale * (cfg.input_size / crops.size if cfg.centre_crop else 1)
    pairs = EvenMix([BlendedPairs(frames, scale) for frames in sets])
    return run.loader(pairs, collate_pairs, batch_size=cfg.batch_size // 2)


def build_schedule(cfg: Config, steps_per_epoch: int, total: int) -> schedules.Schedule:
    step = schedules.exponential(cfg.lr, 0.5, cfg.halve_every * steps_per_epoch)
    warmup = cfg.warmup_epochs * steps_per_epoch
    return schedules.build_schedule(cfg.schedule, cfg.lr, total, warmup, step=step)


if __name__ == "__main__":
    run_script(lambda: train(load_config(Config, demo_data)))
