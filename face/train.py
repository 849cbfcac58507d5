"""Train a face recognition model with CurricularFace, or with another margin."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import torch
from torch import nn

from common import schedules
from common.averaging import start_average, update_average
from common.colors import Normalize
from common.config import load_config
from common.errors import require
from common.inference import Inference
from common.logs import log
from common.metrics import Metrics, join_sets
from common.optimizers import freeze, leave_unclipped, parameter_groups
from common.run import Run
from common.script import run_script
from common.weights import settle

from .backbones import build_backbone
from .dataset import TrainingFaces, open_data
from .demo import demo_data
from .heads import CurricularFace, Head
from .metrics import Embedder
from .model import SIZE
from .options import Config
from .partial_fc import RowwiseAdamW, RowwiseSGD
from .weights import (
    build_margin,
    choose_open_options,
    encoder_of,
    groups_of,
    init_backbone,
    init_head,
)


def train(cfg: Config) -> None:
    with Run(cfg := settle(cfg, choose_open_options)) as run:
        require(
            run.micro_batch_size >= 2,
            f"--batch-size {cfg.batch_size} leaves one face in each rank's micro-batch, and BN "
            f"needs two. Use {2 * cfg.batch_size} or more.",
        )
        people, validation_sets = open_data(cfg, run.attached("people"))
        loader = run.loader(TrainingFaces(people, cfg.shift, cfg.lighting, cfg.degrade_chance))
        run.check_classes("people", people.names)

        pretrained = cfg.pretrained and not run.resumed
        model = build_backbone(
            cfg.backbone, cfg.embedding_size, pretrained, cfg.drop_path, cfg.architecture
        )
        if cfg.init and not run.resumed:
            init_backbone(model, cfg.init, cfg.init_colors)
        model = run.prepare(model, sync_bn=cfg.sync_bn, recompute=cfg.activation_checkpointing)
        encoder_of(model).tune(cfg.tune)
        freeze(groups_of(model), cfg.freeze)
        average = start_average(model, cfg.ema)
        margin = build_margin(cfg.head, cfg.scale, cfg.margin, cfg.easy_margin, cfg.fixed_t)
        classes = len(people.names)
        head = Head(
            classes,
            cfg.embedding_size,
            margin,
            focal_gamma=cfg.focal_gamma,
            sharded=cfg.sharded,
            sample_rate=cfg.sample_rate,
            sub_centres=cfg.sub_centres,
        ).to(run.device)
        used = head.classes_in_step(cfg.batch_size // cfg.accumulate)
        log.info(f"{cfg.backbone} with {cfg.head}. A step uses {used:,} of {classes:,} classes.")
        if cfg.init_head and not run.resumed:
            init_head(head, cfg.init_head)

        leave_unclipped(head.centres)  # as when it is sharded
        optimizer = build_optimizer(cfg, model, head)
        schedule = build_schedule(cfg, loader.steps_per_epoch, run.total_steps(loader))
        run.restore(model=model, average=average, head=head, optimizer=optimizer)
        run.fingerprint_network(torch.empty(1, 3, SIZE, SIZE))
        run.attach(people="\n".join(people.names))  # one string: millions would load slowly
        run.note_files(len(people.labels), people.faces.source)

        normalize = Normalize(*cfg.scaling).to(run.device)
        inference = Inference(run.device, 64, cfg.workers, cfg.skip_unreadable)
        embed = Embedder(average, normalize, inference)
        loss_of = run.compile(head)

        def validate() -> Metrics:
            with run.evaluating(average):
                results = {name: s.evaluate(embed)[0] for name, s in validation_sets.items()}
            return join_sets(results)

        if run.validates_start:
            run.report_untrained(validate())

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
                run.report(validate())


def build_optimizer(cfg: Config, model: nn.Module, head: Head) -> torch.optim.Optimizer:
    """Weight decay never covers BN. The schedule sets the rate."""
    whole = nn.ModuleList([model, head])
    norms = [each for each in whole.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]
    of_norms = [p for layer in norms for p in layer.parameters(recurse=False)]
    rate_scales = encoder_of(model).rate_scales(cfg.layer_decay)
    groups = parameter_groups(whole, cfg.decay_norm_bias, rate_scales, never_decayed=of_norms)
    if cfg.optimizer == "adamw":
        betas = (cfg.momentum, 0.999)
        return RowwiseAdamW(groups, 0.0, betas, weight_decay=cfg.weight_decay, fused=True)
    return RowwiseSGD(groups, lr=0.0, momentum=cfg.momentum, weight_decay=cfg.weight_decay)


def build_schedule(cfg: Config, steps_per_epoch: int, total: int) -> schedules.Schedule:
    step = schedules.stepwise(cfg.lr, [epoch * steps_per_epoch for epoch in cfg.milestones])
    warmup = cfg.warmup_epochs * steps_per_epoch
    return schedules.build_schedule(cfg.schedule, cfg.lr, total, warmup, step=step)


if __name__ == "__main__":
    run_script(lambda: train(load_config(Config, demo_data)))
