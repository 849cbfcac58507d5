import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.face_plain import PlainHead
from common.errors import UserError
from face import partial_fc
from face.backbones import build_backbone
from face.heads import ArcFace, CosFace, CurricularFace, Head, initial_centres
from face.options import Config
from face.partial_fc import RowwiseSGD
from face.train import build_optimizer
from tests.processes import run
from tests.reference import assert_matches, numbers

from .head_checks import MARGINS, check_against_plain, check_labels_and_term, check_sampling

REFERENCE = {name: torch.from_numpy(value) for name, value in numbers("face").items()}
either_head = pytest.mark.parametrize("kind", [PlainHead, Head])


def reference_head(kind, name):
    head = kind(50, 32, MARGINS[name]())
    state = {"centres": REFERENCE["head/kernel"].T, "margin.t": torch.tensor([0.3])}
    head.load_state_dict(state, strict=False)
    return head


@either_head
@pytest.mark.parametrize("name", ["arcface", "curricularface"])
def test_a_step_matches_the_authors(kind, name):
    head, embeddings = (
        reference_head(kind, name),
        REFERENCE["head/embeddings"].clone().requires_grad_(),
    )
    loss = head(embeddings, REFERENCE["head/labels"]).loss
    loss.backward()
    assert_matches(loss, REFERENCE[f"{name}/loss"])
    assert_matches(embeddings.grad, REFERENCE[f"{name}/grad_embeddings"])
    assert_matches(head.centres.grad.T, REFERENCE[f"{name}/grad_kernel"])
    if name == "curricularface":
        assert_matches(head.margin.t, REFERENCE["curricularface/t"])


@pytest.mark.parametrize("name", ["arcface", "curricularface"])
def test_the_logits_match_the_authors(name):
    head = reference_head(PlainHead, name)
    logits, _ = head.logits(REFERENCE["head/embeddings"], REFERENCE["head/labels"])
    assert_matches(logits, REFERENCE[f"{name}/logits"])


@given(st.floats(-0.99, 0.99))
def test_the_true_logits_follow_their_formulas(c):
    def logit(margin):
        return float(margin.true_logit(torch.tensor([[c]], dtype=torch.float64), None)) / 64

    with_angle = math.cos(math.acos(c) + 0.5)
    beyond = c - 0.5 * math.sin(0.5)
    assert logit(CosFace()) == pytest.approx(c - 0.35)
    assert logit(ArcFace(easy_margin=True)) == pytest.approx(with_angle if c > 0 else c)
    assert logit(ArcFace()) == pytest.approx(with_angle if c > math.cos(math.pi - 0.5) else beyond)


@pytest.mark.parametrize("kind", ["fixed t", "mv_arc", "magface", "sub-centres"])
def test_the_rivals_are_their_papers_formulas(kind):
    margin = MARGINS.get(kind, ArcFace)()
    head = Head(20, 4, margin, sub_centres=3 if kind == "sub-centres" else 1).double()
    labels, centres = torch.randint(20, (50,)), F.normalize(head.centres.view(20, -1, 4), dim=2)
    directions = F.normalize(centres[labels, 0] + 0.2 * torch.randn(50, 4))
    lengths = torch.linspace(5, 120, 50).double()[:, None]
    cosines, n = torch.einsum("bd,ckd->bck", directions, centres).amax(2), lengths.clamp(10, 110)
    m = 0.45 + (0.8 - 0.45) * (n - 10) / 100 if kind == "magface" else 0.5
    true = (cosines.gather(1, labels[:, None]).acos() + m).cos()
    stressed = {"fixed t": cosines * (0.7 + cosines), "mv_arc": 1.2 * cosines + 0.2}
    others = torch.where(cosines > true, stressed.get(kind, cosines), cosines)
    expected = F.cross_entropy(64 * others.scatter(1, labels[:, None], true), labels)
    expected += 35 * (1 / n + n / 110**2).mean() * (kind == "magface")
    torch.testing.assert_close(head(directions * lengths, labels).loss, expected)


def test_focal_loss_weighs_each_sample_and_accuracies_ignore_the_margin():
    head = Head(20, 4, CosFace(scale=4), focal_gamma=2.0)
    embeddings, labels = torch.randn(200, 4), torch.randint(20, (200,))
    cosines = F.normalize(embeddings) @ F.normalize(head.centres).T
    p = (4 * (cosines - 0.35 * F.one_hot(labels))).softmax(1)[range(200), labels]
    hits = cosines.topk(5).indices == labels[:, None]
    expected = (-((1 - p) ** 2) * p.log()).mean(), hits[:, 0].float().mean(), hits.sum() / 200
    torch.testing.assert_close(tuple(head(embeddings, labels)), expected)


@pytest.mark.parametrize("build", MARGINS.values(), ids=MARGINS)
@settings(max_examples=25)
@given(st.integers(2, 40), st.integers(1, 50), st.sampled_from([0.0, 2.0]), st.integers(0, 500))
def test_any_blocking_gives_the_plain_heads_step(
    build, monkeypatch, classes, block_size, focal_gamma, kept
):
    monkeypatch.setitem(partial_fc.KEPT_LOGITS, "cpu", kept)
    check_against_plain(build(), classes, block_size, focal_gamma, seed=kept)


class Counting(CurricularFace):
    calls = 0

    def other_logits(self, cosines, true_cosine, norms):
        self.calls += 1
        return super().other_logits(cosines, true_cosine, norms)


@pytest.mark.parametrize(("kept", "calls"), [(400, 4), (399, 5), (100, 7), (0, 8)])
def test_only_the_blocks_that_memory_cannot_keep_are_computed_twice(kept, calls, monkeypatch):
    monkeypatch.setitem(partial_fc.KEPT_LOGITS, "cpu", kept)
    head = Head(40, 4, Counting(), block_size=10)
    head(torch.randn(10, 4), torch.arange(10)).loss.backward()
    assert head.margin.calls == calls


def test_a_block_that_is_computed_again_sees_the_t_that_it_saw(monkeypatch):
    monkeypatch.setitem(partial_fc.KEPT_LOGITS, "cpu", 0)
    views, labels, results = torch.randn(2, 10, 4), torch.arange(10), []
    for kind in (PlainHead, Head):
        torch.manual_seed(0)
        head = kind(40, 4, CurricularFace())
        first = head(views[0], labels).loss
        head.margin.t.fill_(0.9)
        (first + head(views[1], labels).loss).backward()
        results.append((head.centres.grad, head.margin.t))
    assert_matches(results[1][0], results[0][0])
    assert_matches(results[1][1], results[0][1])


def test_centres_that_are_not_one_row_for_each_class_are_refused():
    with pytest.raises(UserError, match="put sub-centres on a further axis"):
        Head(5, 4, CosFace()).shards.parameter(torch.zeros(15, 4))


def test_a_margin_reads_the_labels_and_adds_a_term_to_the_loss():
    check_labels_and_term(sharded=True)


@pytest.mark.parametrize("ranks", [2, 3])
def test_any_sharding_gives_the_plain_heads_step(ranks):
    assert run("-m", "tests.face.head_checks", ranks=ranks).count("all checks hold") == ranks


def test_a_sampled_step_is_the_plain_step_on_the_drawn_classes():
    check_sampling()


@either_head
@pytest.mark.parametrize("sign", [1, -1])
def test_gradients_are_finite_at_a_cosine_of_one(kind, sign):
    head = kind(4, 4, CurricularFace())
    head.centres.data = torch.eye(4)
    embeddings = (sign * torch.eye(4)).requires_grad_()
    head(embeddings, torch.arange(4)).loss.backward()
    assert embeddings.grad.isfinite().all()
    assert head.centres.grad.isfinite().all()


@either_head
def test_autocast_leaves_the_head_in_float32_and_eval_mode_leaves_t(kind):
    head, labels = kind(30, 16, CurricularFace()).eval(), torch.arange(8)
    embeddings = torch.randn(8, 16).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        loss = head(embeddings, labels).loss
    assert loss == head(embeddings.float(), labels).loss
    assert head.margin.t == 0


def test_a_class_starts_at_the_same_centre_in_any_shard():
    whole = initial_centres(range(10_000), 8)
    torch.manual_seed(0)
    assert torch.equal(initial_centres(range(4000, 9000), 8), whole[4000:9000])
    assert float(whole.std()) == pytest.approx(0.01, rel=0.02)
    assert len(whole.unique(dim=0)) == 10_000


def test_a_sparse_step_moves_each_row_as_sgd_would_and_no_other():
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}
    matrix = torch.randn(5, 3, requires_grad=True)
    rows = [row.detach().clone().requires_grad_() for row in matrix]
    ours, oracle = RowwiseSGD([matrix], **options), torch.optim.SGD(rows, **options)
    for micro_batches in ([[0, 1]], [[1, 2], [2, 3]], [[0]]):
        for drawn in micro_batches:
            F.embedding(torch.tensor(drawn), matrix, sparse=True).sin().sum().backward()
            sum(rows[row].sin().sum() for row in drawn).backward()
        for optimizer in (ours, oracle):
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(matrix, torch.stack(rows))
    assert not ours.state[matrix]["momentum_buffer"][4].any()


def test_weight_decay_spares_batch_norm_alone():
    model, head = build_backbone("tiny"), Head(3, 512, ArcFace())
    decayed, spared = build_optimizer(Config(weight_decay=0.5), model, head).param_groups
    assert (decayed["weight_decay"], spared["weight_decay"]) == (0.5, 0)
    norms = {parameter for name, parameter in model.named_parameters() if "norm" in name}
    assert set(spared["params"]) == norms
    assert set(decayed["params"]) == {*model.parameters(), head.centres} - norms
