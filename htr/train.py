"""Train OrigamiNet, or a residual network, to read pages or lines."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import torch
from torch import nn

from common import schedules
from common.averaging import averaged_copy, update_average
from common.config import load_config
from common.inference import Inference
from common.metrics import Metrics, join_sets
from common.optimizers import freeze, fused_optimizer, named_layers, parameter_groups
from common.run import Run
from common.script import run_script
from common.weights import settle

from .ctc import ctc_losses
from .dataset import open_data, stack_by_width, stack_together
from .demo import demo_data
from .network.muon import Muon, muon_groups
from .options import Config
from .text.reader import Reader, score_readings
from .weights import build_network, choose_open_options, init_weights, small_input


def train(cfg: Config) -> None:
    with Run(cfg := settle(cfg, choose_open_options)) as run:
        images, order, validation_sets = open_data(cfg, run.attached("alphabet"))
        alphabet = images.alphabet
        has_bn = cfg.encoder == "residual"
        loader = run.loader(images, stack_together if has_bn else stack_by_width, order)

        model = build_network(cfg, alphabet.classes)
        if cfg.init and not run.resumed:
            init_weights(model, alphabet, cfg)
        freeze(named_layers(model), cfg.freeze)
        # Instance norm would undo channels_last, and the gated network recomputes by itself.
        recompute = cfg.activation_checkpointing if has_bn else "none"
        model = run.prepare(model, channels_last=has_bn, recompute=recompute)
        average = averaged_copy(model)

        optimizer = build_optimizer(cfg, model)
        schedule = build_schedule(cfg, run.total_steps(loader))
        run.restore(model=model, average=average, optimizer=optimizer)
        run.fingerprint_network(small_input(cfg))
        run.attach(alphabet=alphabet.characters, right_to_left=alphabet.right_to_left)
        run.note_files(len(images), lambda index: images.samples[index].image)

        inference = Inference(run.device, 16, cfg.workers, cfg.skip_unreadable)
        reader = Reader(average, alphabet, images.canvas, inference)
        losses_of = run.compile(ctc_losses)

        def validate() -> Metrics:
            with run.evaluating(average):
                results = {
                    name: score_readings(reader.read_samples(samples))
                    for name, samples in validation_sets.items()
                }
            return join_sets(results)

        if run.validates_start:
            run.report_untrained(validate())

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
                run.report(validate())


def build_optimizer(cfg: Config, model: nn.Module) -> torch.optim.Optimizer:
    groups = parameter_groups(model, cfg.decay_norm_bias, only_trained=True)
    if cfg.optimizer != "muon":
        return fused_optimizer(cfg.optimizer, groups, cfg.weight_decay, cfg.momentum)
    dtype = torch.bfloat16 if cfg.precision == "bf16" else torch.float32
    return Muon(muon_groups(groups), cfg.weight_decay, cfg.momentum, dtype)


def build_schedule(cfg: Config, total: int) -> schedules.Schedule:
    decay = schedules.exponential(cfg.lr, 0.1 ** (2 / cfg.decay_steps), every=2)
    warmup = cfg.warmup_steps
    return schedules.build_schedule(cfg.schedule, cfg.lr, total, warmup, exponential=decay)


if __name__ == "__main__":
    run_script(lambda: train(load_config(Config, demo_data)))
