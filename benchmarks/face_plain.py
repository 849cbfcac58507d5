"""The margin softmax as the papers write it: one matrix, in one process. The tests' oracle."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from face.heads import HeadOutput, Margin, initial_centres


class PlainHead(nn.Module):
    def __init__(self, classes: int, size: int, margin: Margin, focal_gamma: float = 0.0) -> None:
        super().__init__()
        self.margin, self.focal_gamma = margin, focal_gamma
        self.centres = nn.Parameter(initial_centres(range(classes), size))

    def logits(self, embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the cosines that they were made from: both (B, classes)."""
        cosines = (F.normalize(embeddings) @ F.normalize(self.centres).T).clamp(-1, 1)
        true_cosine, norms = cosines.gather(1, labels[:, None]), embeddings.norm(dim=1)[:, None]
        if self.training:
            self.margin.observe(true_cosine.detach(), norms.detach())
        others = self.margin.other_logits(cosines, true_cosine, norms)
        true_logit = self.margin.true_logit(true_cosine, norms)
        return others.scatter(1, labels[:, None], true_logit), cosines

    def forward(self, embeddings: Tensor, labels: Tensor) -> HeadOutput:
        with torch.autocast(embeddings.device.type, enabled=False):
            logits, cosines = self.logits(embeddings.float(), labels)
            losses = F.cross_entropy(logits, labels, reduction="none")
        if self.focal_gamma:
            losses = (-torch.expm1(-losses)).clamp_min(1e-12) ** self.focal_gamma * losses
        closer = (cosines > cosines.gather(1, labels[:, None])).sum(1)
        return HeadOutput(losses.mean(), (closer < 1).float().mean(), (closer < 5).float().mean())
