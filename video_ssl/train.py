"""Pretrain video backbones with GOCA, without labels."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import torch
from torch import Tensor

from common import schedules
from common.averaging import start_average, update_average
from common.config import load_config
from common.errors import UserError
from common.inference import Inference
from common.optimizers import fused_optimizer, parameter_groups
from common.run import Run
from common.script import run_script
from common.weights import settle

from .augmentation import augmentation_of
from .collapse import CollapseWatch
from .dataset import TrainingClips, clip_shape, open_data, views_of
from .demo import demo_data
from .formats.clips import DecodedVideos
from .goca import EmbeddingQueue, SwappedPrediction, prototype_spread_loss
from .metrics import Validator, count_used, warn_of_few_samples
from .options import Config
from .weights import build_network, choose_open_options, init_network, small_clips


def train(cfg: Config) -> None:
    with Run(cfg := settle(cfg, choose_open_options)) as run:
        videos, validation_sets = open_data(cfg, cfg.modalities, "--mode")
        groups = [(cfg.long_clips, cfg.long_frames), (cfg.short_clips, cfg.short_frames)]
        augmentation, decoded = augmentation_of(cfg), DecodedVideos(cfg.cache_megabytes)
        loader = run.loader(
            TrainingClips(videos, cfg.modalities, groups, clip_shape(cfg), augmentation, decoded)
        )

        model = build_network(cfg)
        if not run.resumed:
            init_network(model, cfg.init, cfg.prototype_file)
        model = run.prepare(model, sync_bn=cfg.sync_bn, recompute=cfg.activation_checkpointing)
        slots = cfg.queue_length // cfg.batch_size * cfg.batch_size
        shape = (model.streams, cfg.long_clips, slots, cfg.embedding_size)
        queue = EmbeddingQueue(torch.zeros(shape, device=run.device))
        together = cfg.batch_size // cfg.accumulate
        warn_of_few_samples(together, slots, cfg.prototypes)

        average, optimizer = start_average(model, cfg.ema), build_optimizer(cfg, model)
        schedule = build_schedule(cfg, loader.steps_per_epoch, run.total_steps(loader))
        run.restore(model=model, average=average, queue=queue, optimizer=optimizer)
        run.fingerprint_network({name: [small_clips(cfg, name)] for name in cfg.modalities})
        run.attach(flow=videos.flow and videos.flow._asdict())
        run.note_files(len(videos), videos.path)

        inference = Inference(run.device, run.micro_batch_size, cfg.workers, cfg.skip_unreadable)
        views = views_of(cfg, cfg.modalities, cfg.val_clips)
        validate = Validator(validation_sets, videos, cfg.gallery_size, views, inference)
        loss_of = run.compile(_training_loss)
        if cfg.validates and not run.resumed:
            with run.evaluating(average):
                run.report_untrained(validate(average, build_criterion(cfg, 0), together))

        watch, collapse = CollapseWatch(cfg, run.total_steps(loader), run.device), None
        for step in run.steps(loader):
            schedules.set_lr(optimizer, schedule(step.index))
            criterion = build_criterion(cfg, step.epoch)
            learns = cfg.learn_prototypes and step.epoch >= cfg.frozen_prototype_epochs
            prototypes = model.prototypes.requires_grad_(learns)
            for clips, _ in step.micro_batches():
                clips = augmentation.recolor_batch(clips)
                with run.autocast():
                    embeddings = model(clips)
                loss, spread, scores = loss_of(
                    criterion, embeddings, queue.share(), prototypes, cfg.spread_weight
                )
                run.backward(loss)
                if step.epoch >= cfg.queue_epoch:
                    queue.push(embeddings[:, : cfg.long_clips])
                watch.observe(loss - cfg.spread_weight * spread, embeddings)
                used = count_used(scores[0, : cfg.long_clips].detach())
                run.log(loss=loss, prototype_loss=spread, prototypes_used=used)
            run.update(optimizer, cfg.clip_norm)
            if learns:
                model.normalize_prototypes()
            update_average(average, model, step.index, cfg.ema)
            if learns and average is not model:
                average.normalize_prototypes()
            run.log(lr=schedule(step.index))

            if step.validates:
                with run.evaluating(average):
                    run.report(validate(average, criterion, together))
            if collapse := watch.verdict(step.index + 1):
                break  # which saves
    if collapse:
        raise UserError(collapse)


def build_optimizer(cfg: Config, model: torch.nn.Module) -> torch.optim.Optimizer:
    groups = parameter_groups(model, cfg.decay_norm_bias)
    if cfg.optimizer == "larc":
        from timm.optim import Lars

        # LARC without clipping (You et al., 2017). It also adapts the weights that do not decay.
        return Lars(
            groups,
            momentum=cfg.momentum,
            weight_decay=cfg.weight_decay,
            trust_coeff=cfg.trust,
            always_adapt=True,
            foreach=True,
        )
    return fused_optimizer(cfg.optimizer, groups, cfg.weight_decay, cfg.momentum)


def _training_loss(
    criterion: SwappedPrediction,
    embeddings: Tensor,
    queued: Tensor | None,
    prototypes: Tensor,
    spread_weight: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, its term for the prototypes' spread, and the scores (modality, clip, video, K)."""
    # float32 here: the assignment magnifies a cosine's error fifty times
    scores = embeddings @ prototypes.T
    loss = criterion(scores, None if queued is None else queued @ prototypes.detach().T)
    spread = prototype_spread_loss(prototypes)
    return loss + spread_weight * spread, spread, scores


def build_criterion(cfg: Config, epoch: int) -> SwappedPrediction:
    return SwappedPrediction(
        mode=cfg.mode,
        long_clips=cfg.long_clips,
        temperature=cfg.temperature,
        epsilon=cfg.epsilon,
        prior_epsilon=cfg.prior_epsilon,
        cycles=cfg.cycles if epoch >= cfg.guidance_epoch else 0,
        iterations=cfg.sinkhorn_iterations,
        released_sign=cfg.released_sign,
        scale=cfg.loss_scale,
    )


def build_schedule(cfg: Config, steps_per_epoch: int, total: int) -> schedules.Schedule:
    start, end = min(cfg.warmup_lr, cfg.peak_lr), min(cfg.final_lr, cfg.peak_lr)
    warmup = cfg.warmup_epochs * steps_per_epoch
    return schedules.build_schedule("cosine", cfg.peak_lr, total, warmup, start, end)


if __name__ == "__main__":
    run_script(lambda: train(load_config(Config, demo_data)))
