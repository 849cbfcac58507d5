"""Running the backbones over a set of videos."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import name_some, require
from common.inference import Inference

from .dataset import EvaluationClips, Views
from .formats.catalogue import Catalogue
from .formats.clips import ClipShape
from .formats.flow import FlowSettings
from .model import VideoNetwork
from .options import Config


class Features(NamedTuple):
    videos: Catalogue
    """Those that could be read."""
    modalities: Sequence[str]
    means: Tensor
    """(modality, video, F): the mean over a video's views."""
    ends: Tensor
    """(modality, 2, video, F): its first view and its last; or none, if they were not kept."""

    def unit(self, modality: int | None = 0) -> Tensor:
        """(video, F) of unit length. None takes the mean of the modalities."""
        if modality is None:
            return F.normalize(F.normalize(self.means, dim=2).mean(0), dim=1)
        return F.normalize(self.means[modality], dim=1)


def clip_shape(cfg: Config) -> ClipShape:
    return ClipShape(cfg.stride, cfg.crop_size, cfg.short_side, cfg.eval_short_side)


def views_of(
    cfg: Config,
    modalities: Sequence[str],
    clips: int,
    crops: int = 1,
    flow: FlowSettings | None = None,
) -> Views:
    return Views(modalities, clip_shape(cfg), cfg.long_frames, clips, crops, flow)


def extract(
    model: VideoNetwork, videos: Catalogue, views: Views, inference: Inference, ends: bool = True
) -> Features:
    def of_batch(clips: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        features = torch.stack([model.features(name, clips[name]) for name in views.modalities])
        features = features.float().transpose(1, 2)
        return features.mean(1), features[:, [0, -1] if ends else []]

    batches, skipped = inference.map(of_batch, EvaluationClips(videos, views))
    if skipped:
        videos = videos.subset(np.setdiff1d(np.arange(len(videos)), skipped))
    means, first_and_last = zip(*batches, strict=True)
    return Features(
        videos, views.modalities, torch.cat(means, dim=1), torch.cat(first_and_last, dim=2)
    )


@torch.no_grad()
def class_logits(classifier: Any, features: Features) -> Tensor:
    """(video, class), on the CPU."""
    device = next(classifier.parameters()).device
    return classifier.head(features.means[0].to(device)).float().cpu()


def mean_of_classifiers(
    rgb: VideoNetwork, of_rgb: Features, flow: VideoNetwork, of_flow: Features
) -> Tensor:
    """The mean of two classifiers' probabilities, for the same videos."""
    one_sided = sorted(set(of_rgb.videos.names) ^ set(of_flow.videos.names))
    require(
        not one_sided,
        f"{name_some(one_sided, 3)} can be read in only one modality. Prepare or remove them.",
    )
    return (class_logits(rgb, of_rgb).softmax(1) + class_logits(flow, of_flow).softmax(1)) / 2
