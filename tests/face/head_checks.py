"""The head against the plain formula. Tests call these here, and under torchrun."""

import copy
import re
import sys

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.face_plain import PlainHead
from common.distributed import gather_objects, process_group, rank, share_of, world_size
from face import heads, partial_fc
from face.heads import AdaFace, ArcFace, CosFace, CurricularFace, Head, Margin
from tests.common.plain_average import average_gradients
from tests.processes import ROOT
from tests.reference import assert_matches


def readme_margin():
    """The margin that face/reference.md shows, as if it had been pasted into heads.py."""
    (code,) = re.findall(
        r"```python\n(class Combined.*?)```", (ROOT / "face/reference.md").read_text(), re.S
    )
    assert len(code.splitlines()) < 30
    names = vars(heads) | {"MARGINS": {}}
    exec(code, names)
    return names["MARGINS"]["combined"]()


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
    "fixed t": lambda: CurricularFace(fixed_t=0.7),
    "mv_arc": heads.MVArcSoftmax,
    "magface": heads.MagFace,
    "tangled": Tangled,
    "readme": readme_margin,
}


def with_term(plain, embeddings, labels):
    output = plain(embeddings, labels)
    true_cosine = torch.cosine_similarity(embeddings, plain.centres[labels])[:, None]
    term = plain.margin.loss_term(true_cosine, embeddings.norm(dim=1, keepdim=True))
    return output if term is None else output._replace(loss=output.loss + term.mean())


def check_against_plain(margin, classes, block_size, focal_gamma=0.0, seed=0, is_sharded=True):
    """Two steps of the sharded head equal the plain head's on the joined batch, in one process."""
    torch.manual_seed(seed)
    sharded = Head(classes, 8, copy.deepcopy(margin), focal_gamma, is_sharded, 1.0, block_size)
    torch.manual_seed(seed)
    plain = PlainHead(classes, 8, margin, focal_gamma).eval()  # it is called twice
    shard, mine = share_of(classes) if is_sharded else range(classes), share_of(12)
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
        with_term(plain, embeddings, labels).loss.backward()
        torch.testing.assert_close(
            output, with_term(plain, embeddings[mine], labels[mine]), rtol=1e-4, atol=1e-5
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
    head = Head(400, 8, ArcFace(), sample_rate=0.2, block_size=16)
    embeddings, labels, mine = torch.randn(12, 8), torch.randint(100, (12,)), share_of(12)
    torch.manual_seed(rank())
    loss = head(embeddings[mine], labels[mine]).loss
    loss.backward()
    average_gradients(head.parameters())
    assert head.centres.grad.is_sparse
    gradient = head.centres.grad.coalesce()
    rows = gradient.indices()[0]
    parts = gather_objects(
        (rows + head.shards.mine.start, head.centres.data[rows], gradient.values())
    )
    drawn, centres, gradients = (torch.cat(each) for each in zip(*parts, strict=True))
    assert len(drawn) == head.classes_in_step(12) <= 80 + world_size()
    assert torch.isin(labels, drawn).all()

    plain = PlainHead(len(drawn), 8, ArcFace()).eval()
    plain.load_state_dict({"centres": centres})
    positions = torch.searchsorted(drawn, labels)
    plain(embeddings, positions).loss.backward()
    assert_matches(loss, plain(embeddings[mine], positions[mine]).loss)
    assert_matches(gradients, plain.centres.grad)


class ByLabel(Margin):
    """A margin for each true class, a bias for each other one, and a term in the loss."""

    def observe_by_label(self, true_cosine, norms, labels):
        self.seen = labels

    def true_logit_by_label(self, true_cosine, norms, labels):
        return 8 * (true_cosine - labels / 50)

    def other_logits_by_label(self, cosines, true_cosine, norms, labels, classes):
        return 8 * cosines + (classes - labels).sin()

    def loss_term_by_label(self, true_cosine, norms, labels):
        return labels / norms


def check_labels_and_term(sharded, sample_rate=1.0):
    torch.manual_seed(0)
    head = Head(100, 8, ByLabel(), 0, sharded, sample_rate, block_size=7)
    torch.manual_seed(0)
    centres = heads.initial_centres(range(100), 8)
    embeddings = torch.randn(12, 8, requires_grad=True)
    labels, mine = torch.randint(100, (12,)), share_of(12)
    loss = head(embeddings[mine], labels[mine]).loss
    loss.backward()
    ours, embeddings.grad = embeddings.grad[mine] / world_size(), None
    assert head.margin.seen.tolist() == labels[:, None].tolist()

    classes = torch.arange(100)
    if sample_rate < 1:
        drawn = head.centres.grad.coalesce().indices()[0] + head.shards.mine.start
        classes = torch.cat(gather_objects(drawn))
    cosines = F.normalize(embeddings) @ F.normalize(centres[classes]).T
    is_true = classes == labels[:, None]
    logits = 8 * cosines + torch.where(
        is_true, -8 * classes / 50, (classes - labels[:, None]).sin()
    )
    losses = -logits.log_softmax(1)[is_true] + labels / embeddings.norm(dim=1)
    losses.mean().backward()
    assert_matches(loss, losses[mine].mean())
    assert_matches(ours, embeddings.grad[mine])


if __name__ == "__main__":
    with process_group("cpu"):
        partial_fc.KEPT_LOGITS["cpu"] = 130  # some blocks are computed twice
        for build in MARGINS.values():
            for classes, block_size in [(3, 4), (48, 5), (53, 100), (31, 5)]:
                check_against_plain(build(), classes, block_size, focal_gamma=2.0 * (classes == 48))
            check_against_plain(build(), 48, 5, is_sharded=False)
        check_sampling()
        for options in [(True,), (False,), (True, 0.5)]:
            check_labels_and_term(*options)
        sys.stdout.write("all checks hold\n")
