"""Train a line finder on scans whose baselines PAGE or ALTO files mark."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F

from common import schedules
from common.averaging import start_average, update_average
from common.config import load_config
from common.formats.folders import hiding
from common.inference import map_on_ranks
from common.logs import log
from common.metrics import Metrics, join_sets, name_sets
from common.optimizers import parameter_groups
from common.run import Run
from common.script import run_script
from common.seeds import held_out
from common.weights import load_matching, open_weights

from .finder.dataset import Page, TrainingPieces, open_pages
from .finder.finding import Finder
from .finder.metrics import count_matches, score_matches
from .finder.model import BaselineNet
from .formats.samples import split_off, without_validated
from .formats.scans import read_as_marked
from .network.muon import Muon, muon_groups
from .options import FinderConfig


def train_finder(cfg: FinderConfig) -> None:
    with Run(cfg) as run:
        pages, validation_sets = open_data(cfg)
        loader = run.loader(TrainingPieces(pages))

        model = BaselineNet(cfg.channels)
        if cfg.init and not run.resumed:
            load_matching(model, open_weights(cfg.init, cfg.TASK).state(), cfg.init)
        model = run.prepare(model, channels_last=True, recompute=cfg.activation_checkpointing)
        average = start_average(model, cfg.ema)
        groups = muon_groups(parameter_groups(model, cfg.decay_norm_bias))
        optimizer = Muon(groups, cfg.weight_decay, 0.9, torch.float32)
        schedule = schedules.build_schedule("linear", cfg.lr, run.total_steps(loader), 30)
        run.restore(model=model, average=average, optimizer=optimizer)
        run.fingerprint_network(torch.empty(1, 1, 64, 64))
        weight = torch.tensor(2.0, device=run.device)  # a missed line is worse than a false one

        def validate() -> Metrics:
            with run.evaluating(average):
                finder = Finder(average, run.device)
                results = {name: score(finder, some) for name, some in validation_sets.items()}
            return join_sets(results)

        if run.validates_start:
            run.report_untrained(validate())

        for step in run.steps(loader):
            schedules.set_lr(optimizer, schedule(step.index))
            for ink, baselines, stressed in step.micro_batches():
                with run.autocast():
                    logits = model(ink)
                weights = 1 + (cfg.short_weight - 1) * stressed.float()
                loss = F.binary_cross_entropy_with_logits(
                    logits.float(), baselines, weights, pos_weight=weight
                )
                run.backward(loss)
                run.log(loss=loss)
            run.update(optimizer, cfg.clip_norm)
            update_average(average, model, step.index, cfg.ema)
            run.log(lr=schedule(step.index))

            if step.validates:
                run.report(validate())


def open_data(cfg: FinderConfig) -> tuple[list[Page], dict[str, list[Page]]]:
    assert cfg.data
    read = partial(open_pages, image_root=cfg.image_root, skip_unreadable=cfg.skip_unreadable)
    with hiding(cfg.kept_apart):
        pages = read(cfg.data)
    sets = {name: read(path) for name, path in name_sets(cfg.val_data).items()}
    pages = without_validated(pages, sets) if cfg.kept_apart else pages
    if cfg.val_fraction:
        held = held_out(len(pages), cfg.val_fraction)
        pages, sets["unseen"] = split_off(pages, held, f"--val-fraction {cfg.val_fraction}")
    lines = sum(len(page.baselines) for page in pages)
    log.info(f"Training on {len(pages):,} pages with {lines:,} baselines.")
    return pages, sets


def score(finder: Finder, pages: Sequence[Page]) -> Metrics:
    def matches(page: Page) -> tuple[int, int, int]:
        scan = read_as_marked(page.document, page.image, "L")
        return count_matches(finder(scan), page.baselines, len(scan))

    return score_matches(map_on_ranks(matches, pages, "page"))


if __name__ == "__main__":
    run_script(lambda: train_finder(load_config(FinderConfig)))
