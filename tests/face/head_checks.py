"""The sharded head against the plain one. Tests call these here, and under torchrun."""

import copy
import re
import sys

import torch
from torch import nn

from common.distributed import gather_objects, process_group, rank, share_of, world_size
from common.runtime.updates import average_gradients
from face import heads
from face.heads import AdaFace, ArcFace, CosFace, CurricularFace, PlainHead
from face.sharded_head import ShardedHead
from tests.processes import ROOT
from tests.reference import assert_matches


def readme_margin():
    """The margin that face/README.md shows, as if it had been pasted into heads.py."""
    (code,) = re.findall(
        r"```python\n(class MagFace.*?)```", (ROOT / "face/README.md").read_text(), re.S
    )
    assert len(code.splitlines()) < 30
    names = vars(heads) | {"MARGINS": {}}
    exec(code, names)
    return names["MARGINS"]["magface"]()


class Tangled(CurricularFace):
    """Uses all that a margin may: a parameter, and gradients through the norms and true cosine."""

    def __init__(self):
        super().__init__(scale=16)
        self.gain = nn.Parameter(torch.tensor(0.3))

    def other_logits(self, cosines, true_cosine, norms):
        logits = super().other_logits(cosines, true_cosine, norms)
        return logits + self.gain * norms * (cosines - true_cosine).tanh()


MARGINS = {
    "curricularface": CurricularFace,
    "arcface": ArcFace,
    "easy margin": lambda: ArcFace(easy_margin=True),
    "cosface": CosFace,
    "adaface": AdaFace,
    "tangled": Tangled,
    "readme": readme_margin,
}


def check_against_plain(margin, classes, block_size, focal_gamma=0.0, seed=0):
    """Two steps of the sharded head equal the plain head's on the joined batch, in one process."""
    torch.manual_seed(seed)
    sharded = ShardedHead(classes, 8, copy.deepcopy(margin), focal_gamma, 1.0, block_size)
    torch.manual_seed(seed)
    plain = PlainHead(classes, 8, margin, focal_gamma).eval()  # it would gather in training
    shard, mine = share_of(classes), share_of(12)
    assert torch.equal(sharded.centres, plain.centres[shard])

    for _ in range(2):
        labels = torch.randint(classes, (12,))
        # From far off to close by, so that every branch of the margins is taken.
        pull = torch.linspace(-300, 300, 12)[:, None] * plain.centres.detach()[labels]
        embeddings = (torch.randn(12, 8) + pull).requires_grad_()
        local = embeddings.detach()[mine].requires_grad_()
        sharded.zero_grad()
        output = sharded(local, labels[mine])
        output.loss.backward()
        average_gradients(sharded.parameters())

        plain.zero_grad()
        true_cosine = torch.cosine_similarity(embeddings, plain.centres[labels])[:, None]
        margin.observe(true_cosine.detach(), embeddings.detach().norm(dim=1, keepdim=True))
        plain(embeddings, labels).loss.backward()
        torch.testing.assert_close(
            output, plain(embeddings[mine], labels[mine]), rtol=1e-4, atol=1e-5
        )
        torch.testing.assert_close(sharded.margin.state_dict(), margin.state_dict())
        of_embeddings, of_centres = embeddings.grad.clone(), plain.centres.grad.clone()
        of_embeddings[mine], of_centres[shard] = local.grad / world_size(), sharded.centres.grad
        assert_matches(of_embeddings, embeddings.grad)
        assert_matches(of_centres, plain.centres.grad)
        for ours, theirs in zip(sharded.margin.parameters(), margin.parameters(), strict=True):
            assert_matches(ours.grad, theirs.grad)


def check_sampling():
    """A sampled step is the plain head's step over just the classes that it drew."""
    torch.manual_seed(0)
    head = ShardedHead(400, 8, ArcFace(), sample_rate=0.2, block_size=16)
    embeddings, labels, mine = torch.randn(12, 8), torch.randint(100, (12,)), share_of(12)
    torch.manual_seed(rank())
    loss = head(embeddings[mine], labels[mine]).loss
    loss.backward()
    average_gradients(head.parameters())
    assert head.centres.grad.is_sparse
    gradient = head.centres.grad.coalesce()
    rows = gradient.indices()[0]
    parts = gather_objects((rows + head.shard.start, head.centres.data[rows], gradient.values()))
    drawn, centres, gradients = (torch.cat(each) for each in zip(*parts, strict=True))
    assert len(drawn) == head.classes_in_step(12) <= 80 + world_size()
    assert torch.isin(labels, drawn).all()

    plain = PlainHead(len(drawn), 8, ArcFace()).eval()
    plain.load_state_dict({"centres": centres})
    positions = torch.searchsorted(drawn, labels)
    plain(embeddings, positions).loss.backward()
    assert_matches(loss, plain(embeddings[mine], positions[mine]).loss)
    assert_matches(gradients, plain.centres.grad)


def check_plain_head_pools_t():
    torch.manual_seed(0)
    head = PlainHead(5, 8, CurricularFace())
    embeddings, labels, mine = torch.randn(12, 8), torch.randint(5, (12,)), share_of(12)
    head(embeddings[mine], labels[mine])
    mean = torch.cosine_similarity(embeddings, head.centres[labels]).mean()
    assert_matches(head.margin.t, 0.01 * mean[None])


if __name__ == "__main__":
    with process_group("cpu"):
        for build in MARGINS.values():
            for classes, block_size in [(3, 4), (48, 5), (53, 100)]:
                check_against_plain(build(), classes, block_size, focal_gamma=2.0 * (classes == 48))
        check_sampling()
        check_plain_head_pools_t()
        sys.stdout.write("all checks hold\n")
