"""From features to classes: a fine-tuned classifier, the mean of two, and the linear probe."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import name_some, require

from ..metrics import Features
from ..model import VideoNetwork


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


_ITERATIONS = 300


def probe_logits(
    features: Tensor, labels: Tensor, classes: int, unseen: Tensor, penalty: float
) -> Tensor:
    """Fit standardised (n, F) by L-BFGS, and return the logits of `unseen`.

    It minimises the summed cross-entropy plus `penalty · ‖W‖² / 2`. That is convex, so there is
    no rate or seed to choose.
    """
    deviation, mean = torch.std_mean(features, dim=0, correction=0)
    deviation = deviation.where(deviation > 1e-6, 1)
    standardised = (features - mean).div_(deviation)
    weight = features.new_zeros(classes, features.shape[1], requires_grad=True)
    bias = features.new_zeros(classes, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=_ITERATIONS, history_size=20, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(F.linear(standardised, weight, bias), labels)
        loss = loss + penalty * weight.square().sum() / (2 * len(features))
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    return F.linear((unseen - mean) / deviation, weight, bias).detach()
