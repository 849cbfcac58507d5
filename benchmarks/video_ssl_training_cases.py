"""The video task's whole step and its loader, at the paper's sizes."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import torchvision.transforms.v2.functional as T
from torch import Tensor, nn

from common.data import Draw
from common.normalize import Normalize
from video_ssl.augmentation import Augmentation
from video_ssl.features import clip_shape
from video_ssl.model import build_network
from video_ssl.networks import STATISTICS
from video_ssl.options import Config
from video_ssl.preparation import Preparation

from . import video_ssl_plain as plain
from .loaders import assert_same_pixels, film, loader_case, training_loader
from .measure import Case
from .scripts import ROOT
from .steps import PlainLoop, Start, StepCase

RECIPE = ROOT / "video_ssl/configs/ucf101.py"
GROUPS = [(Config.long_clips, Config.long_frames), (Config.short_clips, Config.short_frames)]
Clips = dict[str, list[Tensor]]


def video_ssl_step(device: torch.device, scratch: Path) -> StepCase:
    """Two R(2+1)D-18 on six clips of each video. A GPU takes two videos.

    A CPU takes one, with clips of half the length: in full, the two sides need 24 GB.
    """

    def plain_loop(start: Start) -> PlainLoop:
        model, clips = build_network(Config()).to(device), _normalized(start.batch[0])
        model.load_state_dict(start.states["model"])

        def features(backbone: nn.Module, group: Tensor) -> Tensor:
            return backbone(group.to(device).flatten(0, 1)).unflatten(0, group.shape[:2])

        def metrics() -> dict[str, Tensor]:
            both = [
                torch.cat([features(backbone, group) for group in clips[name]], dim=1)
                for name, backbone in model.backbones.items()
            ]
            stacked = torch.stack(both).transpose(1, 2)
            embeddings = F.normalize(model.heads[0](stacked.flatten(0, 2)))
            scores = embeddings.unflatten(0, stacked.shape[:3]) @ model.prototypes.detach().T
            return {"loss": plain.guided_loss(scores)}

        return PlainLoop(model, plain.LARC(model.parameters(), 0.01, momentum=0.9), metrics)

    flags = [*_write_videos(scratch, 2, 70), "--batch-size"]
    flags += [1, "--long-frames", 16, "--short-frames", 8] if device.type == "cpu" else [2]
    return StepCase("video_ssl", flags, plain_loop, repeats=2)


def video_ssl_loader(device: torch.device, scratch: Path) -> Case:
    """Four prepared videos of UCF101's mean length, 7 seconds: six clips each in RGB and flow."""
    flags = [*_write_videos(scratch, 4, 180), "--batch-size", 2]
    loader, chances = training_loader("video_ssl", scratch, *flags), Augmentation()
    shape = clip_shape(Config())

    def plain_sample(draw: Draw) -> Clips:
        video = plain.decode_whole(scratch / f"data/videos/{draw.sample}.mp4")
        flow = plain.decode_whole(scratch / f"data/videos_flow/{draw.sample}.mp4")
        drawn = [
            [chances.draw_clip(shape, n, len(video), draw.rng) for _ in range(c)] for c, n in GROUPS
        ]
        cut = {
            "rgb": lambda clip: plain.recolor_in_float(
                plain.cut_in_float(video, clip, shape.crop_size), chances, draw.rng
            ),
            "flow": lambda clip: plain.cut_flow_in_float(flow, clip, shape),
        }
        return {
            name: [
                T.normalize(torch.stack(list(map(cut[name], group))), *STATISTICS[name]).movedim(
                    1, 2
                )
                for group in drawn
            ]
            for name in cut
        }

    def check(expected: Clips, actual: tuple[Clips, Tensor]) -> None:
        for name, groups in _normalized(actual[0]).items():
            for want, got in zip(expected[name], groups, strict=True):
                # The windows lie up to half a pixel apart.
                assert_same_pixels(want, got, STATISTICS[name][1], levels=8)

    return loader_case(loader, plain_sample, check)


def _normalized(clips: Clips) -> Clips:
    """For each modality and group, float32 (video, clip, C, T, H, W)."""
    return {
        name: [Normalize(*STATISTICS[name])(group).movedim(1, 2).contiguous() for group in groups]
        for name, groups in clips.items()
    }


def _write_videos(folder: Path, count: int, length: int) -> list[object]:
    rng, preparation = np.random.default_rng(0), Preparation(folder / "data", 240, "dis")
    preparation.claim(folder / "none")
    for number in range(count):
        frames = film(rng, length, 240, 320)
        preparation.add_flow(preparation.add_video(str(number), frames, 25))
    return ["--cfg", RECIPE, "--data", folder / "data"]


CASES = [video_ssl_step]
CPU_CASES = [video_ssl_loader]
