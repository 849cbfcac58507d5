"""Train a face recognition model with CurricularFace, ArcFace, CosFace or AdaFace."""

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

from collections.abc import Collection

from common import schedules
from common.averaging import start_average, update_average
from common.errors import require
from common.formats.splits import warn_of_shared_files
from common.inference import Inference
from common.logs import log
from common.normalize import Normalize
from common.optimizers import leave_unclipped
from common.results import join_sets
from common.run import Run
from common.script import run_script

from .backbones import build_backbone
from .dataset import People, TrainingFaces, open_people
from .demo import demo_data
from .finetuning import freeze, with_network_of_init
from .formats.evaluation_sets import open_evaluation_sets
from .formats.ijb import TemplateSet
from .formats.pairs import PairSet, pairs_from_people
from .heads import CurricularFace
from .metrics import EvaluationSet
from .model import Embedder, build_head, build_margin, init_backbone, init_head
from .optimizer import build_optimizer


def train(cfg: Config) -> None:
    with Run(cfg := with_network_of_init(cfg)) as run:
        require(
            run.micro_batch_size >= 2,
            f"--batch-size {cfg.batch_size} leaves one face in each rank's micro-batch, and BN "
            f"needs two. Use {2 * cfg.batch_size} or more.",
        )
        people, validation_sets = open_data(cfg)
        loader = run.loader(TrainingFaces(people, cfg.shift, cfg.lighting, cfg.degrade_chance))

        pretrained = cfg.pretrained and not run.resumed
        model = build_backbone(cfg.backbone, cfg.embedding_size, pretrained, cfg.drop_path)
        if cfg.init and not run.resumed:
            init_backbone(model, cfg.init)
        model = run.prepare(model, sync_bn=cfg.sync_bn)
        freeze(model, cfg.freeze)
        average = start_average(model, cfg.ema)
        margin = build_margin(cfg.head, cfg.scale, cfg.margin, cfg.easy_margin)
        classes = len(people.names)
        head = build_head(
            classes, cfg.embedding_size, margin, cfg.focal_gamma, cfg.sharded, cfg.sample_rate
        ).to(run.device)
        used = head.classes_in_step(cfg.batch_size // cfg.accumulate)
        log.info(f"{cfg.backbone} with {cfg.head}. A step uses {used:,} of {classes:,} classes.")
        if cfg.init_head and not run.resumed:
            init_head(head, cfg.init_head)

        leave_unclipped(head.centres)  # so that both heads take the same step
        optimizer = build_optimizer(
            model,
            head,
            momentum=cfg.momentum,
            weight_decay=cfg.weight_decay,
            name=cfg.optimizer,
            decay_norm_bias=cfg.decay_norm_bias,
        )
        schedule = build_schedule(cfg, loader.steps_per_epoch, run.total_steps(loader))
        run.restore(model=model, average=average, head=head, optimizer=optimizer)
        run.attach(people="\n".join(people.names))  # one string: millions would load slowly

        normalize = Normalize(cfg.mean, cfg.std).to(run.device)
        inference = Inference(run.device, 64, cfg.workers, cfg.skip_unreadable)
        embed = Embedder(average, normalize, inference)
        loss_of = run.compile(head)

        for step in run.steps(loader):
            schedules.set_lr(optimizer, schedule(step.index))
            for pixels, labels in step.micro_batches():
                with run.autocast():
                    loss, top1, top5 = loss_of(model(normalize(pixels)), labels)
                run.backward(loss)
                run.log(loss=loss, top1=top1, top5=top5)
            run.update(optimizer, cfg.clip_norm)
            update_average(average, model, step.index, cfg.ema)
            run.log(lr=schedule(step.index))
            if isinstance(margin, CurricularFace):
                run.log(t=margin.t)

            if step.validates:
                with run.evaluating(average):
                    results = {name: s.evaluate(embed)[0] for name, s in validation_sets.items()}
                run.report(join_sets(results))


def open_data(cfg: Config) -> tuple[People, dict[str, EvaluationSet]]:
    assert cfg.data is not None
    people = open_people(cfg.data, cfg.image_root)
    people.faces.warn_if_unaligned()
    require(len(people.names) >= 2, f"{cfg.data} holds one person. Training needs two or more.")
    validation_sets = open_evaluation_sets(cfg.val_data, allow_missing=cfg.skip_unreadable)
    for name, each in validation_sets.items():
        if isinstance(each, PairSet):
            warn_of_shared_files(name, list(each.faces.files()), people.faces.files())
    if cfg.val_fraction:
        people, unseen = people.split(cfg.val_fraction)
        validation_sets["unseen"] = pairs_from_people(unseen, f"--val-fraction {cfg.val_fraction}")
        log.info(f"{len(unseen.names):,} people are kept back for validation.")
    only_ijb = {type(each) for each in validation_sets.values()} == {TemplateSet}
    require(
        not (only_ijb and cfg.best_metric.endswith("accuracy")),
        "IJB has no accuracy to pick best.pt by. Pass --best-metric tar_at_far_1e-4.",
    )
    _require_measurable(cfg.best_metric, validation_sets.values())
    log.info(f"Training on {len(people.labels):,} images of {len(people.names):,} people.")
    return people, validation_sets


def _require_measurable(metric: str, sets: Collection[EvaluationSet]) -> None:
    if sets and "tar_at_far_" in metric:
        needed = round(1 / float(metric.rpartition("_")[2]))
        require(
            any((~each.same).sum() >= needed for each in sets),
            f"--best-metric {metric} needs {needed:,} pairs of different people, and no "
            "validation set has as many. Choose a higher rate, or auc.",
        )


def build_schedule(cfg: Config, steps_per_epoch: int, total: int) -> schedules.Schedule:
    step = schedules.stepwise(cfg.lr, [epoch * steps_per_epoch for epoch in cfg.milestones])
    warmup = cfg.warmup_epochs * steps_per_epoch
    return schedules.build_schedule(cfg.schedule, cfg.lr, total, warmup, step=step)


if __name__ == "__main__":
    run_script(lambda: train(load_config(Config, demo_data)))
