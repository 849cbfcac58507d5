"""The linear probe: logistic regression on frozen features."""

import torch
import torch.nn.functional as F
from torch import Tensor

_ITERATIONS = 300


def probe_logits(
    features: Tensor, labels: Tensor, classes: int, unseen: Tensor, penalty: float = 1.0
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
