"""Fine-tune a video backbone as a classifier, or train one from scratch."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import dataclasses

import torch
import torch.nn.functional as F

from common import schedules
from common.averaging import start_average, update_average
from common.config import config_from_checkpoint, config_from_recipe, load_config
from common.data import require_every_class
from common.errors import require
from common.formats.videos import Video
from common.inference import Inference
from common.logs import log
from common.metrics import Metrics, join_sets
from common.migrations import are_composed
from common.optimizers import fused_optimizer, parameter_groups
from common.options import plain_values
from common.run import Run
from common.script import run_script

from .augmentation import augmentation_of
from .dataset import TrainingClips, clip_shape, open_data, views_of
from .formats.catalogue import refuse_shared_sources
from .formats.clips import DecodedVideos
from .metrics import Features, classification, extract
from .model import Classifier, VideoNetwork
from .options import Config, FinetuneConfig
from .weights import Trained, build_backbone, choose_modality, load_trainable, small_clips


def finetune(cfg: FinetuneConfig) -> None:
    require(
        cfg.init or cfg.scratch,
        "Fine-tuning starts from a checkpoint of train.py, or from r2plus1d_18 or s3d. Pass it as "
        "--init, or start from random weights with --scratch RECIPE.",
    )
    with Run(cfg) as run:
        start = (
            load_trainable(cfg.init) if cfg.init else _untrained(cfg, run.attached("pretraining"))
        )
        modality = choose_modality(start, cfg.modality, cfg.init or "--scratch")
        videos, validation_sets = open_data(cfg, [modality], "--modality", start.flow)
        if are_composed(run.attached("classes")):
            videos = videos.with_composed_classes()
        run.check_classes("classes", videos.classes)
        if cfg.label_fraction < 1:
            videos = videos.share_of_each_class(cfg.label_fraction, cfg.seed)
            log.info(f"--label-fraction keeps {len(videos):,} of them.")
        for each in (videos, *validation_sets.values()):
            each.labels_among(videos.classes, "the training set")
        for each in validation_sets.values():
            refuse_shared_sources(videos, each)
        require_every_class(videos.classes, videos.labels, lambda n: len(Video(videos.path(n))))
        augmentation, decoded = augmentation_of(cfg), DecodedVideos(cfg.cache_megabytes)
        groups, shape = [(1, start.cfg.long_frames)], clip_shape(start.cfg)
        loader = run.loader(TrainingClips(videos, [modality], groups, shape, augmentation, decoded))

        backbone = build_backbone(start.cfg, modality)
        backbone.load_state_dict(start.model.backbones[modality].state_dict())
        model = Classifier(modality, backbone, len(videos.classes), cfg.dropout)
        model = run.prepare(model, sync_bn=cfg.sync_bn, recompute=cfg.activation_checkpointing)
        average = start_average(model, cfg.ema)
        lr_scale = cfg.backbone_lr_scale if cfg.init else 1.0
        scales: dict[torch.Tensor, float] = dict.fromkeys(model.backbones.parameters(), lr_scale)
        parts = parameter_groups(model.backbones, cfg.decay_norm_bias, scales)
        parts += parameter_groups(model.head, cfg.decay_norm_bias)
        optimizer = fused_optimizer(cfg.optimizer, parts, cfg.weight_decay, cfg.momentum)
        warmup = cfg.warmup_epochs * loader.steps_per_epoch
        schedule = schedules.build_schedule("cosine", cfg.lr, run.total_steps(loader), warmup)
        run.restore(model=model, average=average, optimizer=optimizer)
        run.fingerprint_network(small_clips(start.cfg, modality))
        run.attach(pretraining=plain_values(start.cfg), modality=modality, classes=videos.classes)
        run.attach(flow=videos.flow and videos.flow._asdict())
        run.note_files(len(videos), videos.path)

        inference = Inference(run.device, run.micro_batch_size, cfg.workers, cfg.skip_unreadable)
        views = views_of(start.cfg, [modality], cfg.val_clips)
        cross_entropy = run.compile(F.cross_entropy)

        def score(unseen: Features) -> Metrics:
            labels = unseen.videos.labels_among(videos.classes, "the training set")
            logits = average.head(unseen.means[0].to(run.device))
            return classification(logits, labels) | {"count": len(labels)}

        def validate() -> Metrics:
            with run.evaluating(average):
                results = {
                    name: score(extract(average, each, views, inference, ends=False))
                    for name, each in validation_sets.items()
                }
            return join_sets(results)

        if run.validates_start:
            run.report_untrained(validate())

        for step in run.steps(loader):
            schedules.set_lr(optimizer, schedule(step.index))
            for clips, labels in step.micro_batches():
                clips = augmentation.recolor_batch(clips)
                with run.autocast():
                    logits = model(*clips[modality])
                loss = cross_entropy(logits.float(), labels)
                run.backward(loss)
                run.log(loss=loss, top1=(logits.argmax(1) == labels).float().mean())
            run.update(optimizer, cfg.clip_norm)
            update_average(average, model, step.index, cfg.ema)
            run.log(lr=schedule(step.index))

            if step.validates:
                run.report(validate())


def _untrained(cfg: FinetuneConfig, resumed: dict | None) -> Trained:
    assert cfg.scratch
    described, modality = config_from_recipe(Config, cfg.scratch), cfg.modality or "rgb"
    described = dataclasses.replace(described, data=None)  # it has learnt from nothing
    if resumed:  # the recipe may have been corrected since
        described = config_from_checkpoint(Config, {"config": resumed}, cfg.scratch)
    return Trained(
        VideoNetwork({modality: build_backbone(described, modality)}), described, None, []
    )


if __name__ == "__main__":
    run_script(lambda: finetune(load_config(FinetuneConfig)))
