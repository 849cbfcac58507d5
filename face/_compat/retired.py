"""What a release offered, and nothing here uses any more."""

import copy
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import tuning
from common.distributed import single_process, world_size
from common.scripts.preparing import Preparing

from .. import prepare
from ..heads import Head, HeadOutput, Margin, summarise
from ..photos import Photos
from ..weights import groups_of


def write_crops(photos: Photos, crops: list[str], out: Path) -> None:
    """Write the crops that `out` still lacks, and list the photos that gave none."""
    with Preparing(out, out) as preparing:
        prepare.update_crops(preparing, photos, crops, removes=False)


def copy_pair_lists(data: Path, out: Path) -> None:
    for listed in data.glob("[pP]airs*.txt") if data.is_dir() else []:
        shutil.copyfile(listed, out / listed.name)


def freeze(model: nn.Module, names: Iterable[str]) -> None:
    tuning.freeze(groups_of(model), names)


class PlainHead(Head):
    def __init__(
        self, classes: int, embedding_size: int, margin: Margin, focal_gamma: float = 0.0
    ) -> None:
        super().__init__(classes, embedding_size, margin, focal_gamma, sharded=False)

    def forward(self, embeddings: Tensor, labels: Tensor) -> HeadOutput:
        if type(self).logits is PlainHead.logits:  # else a subclass's own must take effect
            return super().forward(embeddings, labels)
        with torch.autocast(embeddings.device.type, enabled=False):
            logits, cosines = self.logits(embeddings.to(self.centres.dtype), labels)
            cross_entropy = F.cross_entropy(logits, labels, reduction="none")
        closer = (cosines > cosines.gather(1, labels[:, None])).sum(1)
        return summarise(cross_entropy, closer, self.focal_gamma)

    def logits(self, embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        cosines = self.cosines(F.normalize(embeddings), self.centres)
        true = cosines.gather(1, labels[:, None]), embeddings.norm(dim=1, keepdim=True)
        if self.training:
            self.margin.observe(*map(self.shards.of_all_ranks, true))
        others = self.margin.other_logits(cosines, *true)
        return others.scatter(1, labels[:, None], self.margin.true_logit(*true)), cosines


class ShardedHead(Head):
    def __init__(
        self,
        classes: int,
        embedding_size: int,
        margin: Margin,
        focal_gamma: float = 0.0,
        sample_rate: float = 1.0,
        block_size: int | None = None,
        by_hand: bool | None = None,
    ) -> None:
        super().__init__(
            classes, embedding_size, margin, focal_gamma, True, sample_rate, block_size
        )
        self.shard, self.by_hand = self.shards.mine, False
        self.sample_rate, self.block_size = sample_rate, block_size

    def forward(self, embeddings: Tensor, labels: Tensor) -> HeadOutput:
        self.shards.sample_rate, self.shards.block_size = self.sample_rate, self.block_size
        return super().forward(embeddings, labels)


def build_head(
    classes: int,
    embedding_size: int,
    margin: Margin,
    focal_gamma: float = 0.0,
    sharded: bool = True,
    sample_rate: float = 1.0,
) -> Head:
    if sharded and classes >= world_size():
        return ShardedHead(classes, embedding_size, margin, focal_gamma, sample_rate)
    return PlainHead(classes, embedding_size, margin, focal_gamma)


def compare_with_others(
    margin: Margin,
    directions: Tensor,
    centres: Tensor,
    true_rows: Tensor,
    true_cosine: Tensor,
    norms: Tensor,
    block_size: int | None = None,
    by_hand: bool | None = None,
) -> tuple[Tensor, Tensor]:
    with torch.random.fork_rng(devices=[]):
        head = Head(len(centres), 0, margin, sharded=False, block_size=block_size)
    classes = torch.arange(len(centres), device=centres.device)
    return head.compare(directions, true_cosine, norms, true_rows[:, None], centres, classes)


Reshape = Callable[[Tensor, Tensor], Tensor | None]


def can_go_by_hand(margin: Margin) -> bool:
    return False  # no derivative is written out


def matches_plain_head(margin: Margin, focal_gamma: float) -> bool:
    return True  # they are the same code


def agree_on_probe(margin: Margin, *ways: Callable[[Margin], list[Tensor]]) -> bool:
    def results(way: Callable[[Margin], list[Tensor]], state: float | None) -> list[Tensor]:
        probed = copy.deepcopy(margin).to("cpu", torch.float64).train()
        for buffer in () if state is None else probed.buffers():
            buffer.fill_(state or 0)
        torch.default_generator.manual_seed(0)
        return way(probed)

    with single_process(), torch.random.fork_rng(devices=[]), torch.enable_grad():
        try:
            for state in (None, 0.2, 0.9):
                torch.testing.assert_close(*(results(w, state) for w in ways), rtol=1e-6, atol=1e-7)
        except (AssertionError, RuntimeError):
            return False
    return True
