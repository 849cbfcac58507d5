"""The long clips' embeddings from recent steps, which make a small batch look larger."""

from typing import Any

import torch
from torch import Tensor

from common.distributed import all_gather, share_of


class EmbeddingQueue:
    """Holds (modality, long clip, slot, D), newest first. Every rank keeps all of it."""

    def __init__(self, embeddings: Tensor, filled: int = 0) -> None:
        self.embeddings, self.filled = embeddings, filled
        self.length = embeddings.shape[2]

    def share(self) -> Tensor | None:
        """The slots that this rank adds to the assignment; None until the queue is full."""
        if not self.length or self.filled < self.length:
            return None
        mine = share_of(self.length)
        return self.embeddings[:, :, mine.start : mine.stop]

    def push(self, embeddings: Tensor) -> None:
        """Add every rank's (modality, long clip, video, D). Every rank must call it."""
        if self.length:
            newest = all_gather(embeddings.detach().movedim(2, 0)).movedim(0, 2)
            self.embeddings = torch.cat([newest, self.embeddings], dim=2)[:, :, : self.length]
            self.filled = min(self.length, self.filled + newest.shape[2])

    def state_dict(self) -> dict[str, Any]:
        return {"embeddings": self.embeddings.contiguous(), "filled": self.filled}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.embeddings.copy_(state["embeddings"])
        self.filled = state["filled"]
