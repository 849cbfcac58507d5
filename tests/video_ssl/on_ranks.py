"""Checks of the assignment across ranks, which test_goca.py runs under torchrun."""

from unittest import mock

import torch
import torch.distributed as dist

from common import distributed
from common.distributed import share_of
from tests.reference import assert_matches, numbers
from video_ssl.goca import EmbeddingQueue, SwappedPrediction
from video_ssl.sinkhorn import assign


def check():
    reference = {name: torch.tensor(v).float() for name, v in numbers("video_ssl").items()}
    prototypes, embeddings = reference["prototypes"], reference["embeddings"]
    scores, mine = embeddings @ prototypes.T, list(share_of(8))  # uneven on three ranks
    assert_matches(assign(scores[0, 0, mine], 0.02), reference["sinkhorn/plain"][mine])
    guided = assign(scores[0, 0, mine], 0.02, assign(scores[1, 0, mine], 0.02), 0.03)
    assert_matches(guided, reference["sinkhorn/guided"][mine])

    queue = EmbeddingQueue(torch.zeros_like(reference["queue"]))
    queue.load_state_dict({"embeddings": reference["queue"], "filled": 16})
    with (
        mock.patch.object(distributed, "_gather_into", wraps=distributed._gather_into) as gathers,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sums,
    ):
        loss = SwappedPrediction()(scores[:, :, mine], queue.share() @ prototypes.T)
        queue.push(embeddings[:, :2, list(share_of(6))])
    assert gathers.call_count + sums.call_count == 7
    assert_matches(distributed.sum_in_place(loss * len(mine) / 8), reference["loss/guided_queue"])
    expected = torch.cat([embeddings[:, :2, :6], reference["queue"][:, :, :10]], dim=2)
    assert torch.equal(queue.embeddings, expected)


if __name__ == "__main__":
    with distributed.process_group("cpu"):
        check()
        print(f"holds on rank {distributed.rank()}", flush=True)
