"""The video task's whole step and its loader, at the paper's sizes."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.data import Draw
from experiments.scripts import ROOT
from video_ssl.augmentation import augmentation_of
from video_ssl.dataset import clip_shape
from video_ssl.formats.prepared import PreparedFolder
from video_ssl.options import Config
from video_ssl.weights import build_network

from . import video_ssl_plain as plain
from .loaders import assert_same_pixels, film, loader_case, training_loader
from .measure import Case
from .plain_loop import PlainLoop, Start
from .steps import StepCase

RECIPE = ROOT / "video_ssl/configs/ucf101.py"
GROUPS = [(Config.long_clips, Config.long_frames), (Config.short_clips, Config.short_frames)]
Clips = dict[str, list[Tensor]]


def video_ssl_step(device: torch.device, scratch: Path) -> StepCase:
    """Two R(2+1)D-18 on six clips of each video. A GPU takes two videos.

    A CPU takes one, with clips of half the length: in full, the two sides need 24 GB.
    """
    flags = [*_write_videos(scratch, 2, 70), "--batch-size"]
    flags += [1, "--long-frames", 16, "--short-frames", 8] if device.type == "cpu" else [2]
    return StepCase("video_ssl", flags, plain_loop, repeats=3)


def plain_loop(start: Start) -> PlainLoop:
    model = start.prepare(build_network(start.cfg))
    model.load_state_dict(start.states["model"])
    loss_of = start.compile(plain.guided_loss)
    backbones = {name: start.compile(backbone) for name, backbone in model.backbones.items()}

    def features(name: str, group: Tensor) -> Tensor:
        clips = start.laid_out(model.normalize[name](group.flatten(0, 1)))
        return backbones[name](clips).unflatten(0, group.shape[:2])

    def metrics(batch: tuple[Clips, Tensor]) -> dict[str, Tensor]:
        clips = augmentation_of(start.cfg).recolor_batch(batch[0])
        both = [torch.cat([features(n, group) for group in clips[n]], dim=1) for n in backbones]
        stacked = torch.stack(both).transpose(1, 2)
        rows = [model.heads[0](modality.flatten(0, 1)) for modality in stacked]
        embeddings = F.normalize(torch.cat(rows).float())
        with torch.autocast(start.device.type, enabled=False):
            scores = embeddings.unflatten(0, stacked.shape[:3]) @ model.prototypes.detach().T
            return {"loss": start.cfg.loss_scale * loss_of(scores)}

    return PlainLoop(model, plain.LARC(model.parameters(), 0.01, 0.9, fused=start.fused), metrics)


def video_ssl_loader(device: torch.device, scratch: Path) -> Case:
    """Four prepared videos of UCF101's mean length, 7 seconds: six clips each in RGB and flow."""
    flags = [*_write_videos(scratch, 4, 180), "--batch-size", 2]
    flags += ["--clip-gap", 0, "--no-separate-crops"]  # so that both sides draw the same clips
    loader, chances = training_loader("video_ssl", scratch, *flags), augmentation_of(Config())
    shape = clip_shape(Config())

    def plain_sample(draw: Draw) -> dict:
        drawn = [chances.draw_clip(shape, n, 180, draw.rng) for c, n in GROUPS for _ in range(c)]
        video, flow = (
            scratch / f"data/{kind}/{draw.sample}.mp4" for kind in ("videos", "videos_flow")
        )
        cut = {
            "rgb": plain.cut(video, drawn, shape),
            "flow": plain.cut_flow(flow, 180, drawn, shape),
        }
        chances.draw_colors(len(drawn), draw.rng)
        long = Config.long_clips
        return {name: [np.stack(each[:long]), np.stack(each[long:])] for name, each in cut.items()}

    def check(expected: Clips, actual: tuple[Clips, Tensor]) -> None:
        for name, groups in expected.items():
            for want, got in zip(groups, actual[0][name], strict=True):
                assert_same_pixels(want, got, levels=0)

    return loader_case(loader, plain_sample, check)


def _write_videos(folder: Path, count: int, length: int) -> list[object]:
    rng, preparation = np.random.default_rng(0), PreparedFolder(folder / "data", 240, "dis")
    preparation.claim(folder / "none")
    for number in range(count):
        frames = film(rng, length, 240, 320)
        preparation.add_flow(preparation.add_video(str(number), frames, 25))
    return ["--cfg", RECIPE, "--data", folder / "data"]


CASES = [video_ssl_step]
CPU_CASES = [video_ssl_loader]
