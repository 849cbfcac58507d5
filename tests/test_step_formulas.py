"""Each train.py puts its parts together as its paper says: the step against a plain formula."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from benchmarks.face_plain import PlainHead
from common.colors import blend
from common.config import config_from_checkpoint
from common.run import Run
from face.heads import CosFace
from htr.ctc import ctc_losses
from relabel.label_pooling import pool_labels
from video_ssl.options import Config as VideoConfig
from video_ssl.train import build_criterion

from .htr.conftest import TINY_LINE_RECIPE, write_lines
from .processes import checkpoint, history, run
from .test_steps import train_demo

QUIET = ("--device", "cpu", "--log-every", 1)


@pytest.fixture
def seen(monkeypatch):
    """The batches of a run, its network's inputs and outputs, and its parts' state at each step."""
    seen = SimpleNamespace(batches=[], inputs=[], outputs=[], states=[])
    steps, restore = Run.steps, Run.restore

    def note_call(model, inputs, output):
        if model.training:
            seen.inputs.append(inputs[0])
            seen.outputs.append(output)

    def watched_restore(self, **parts):
        seen.parts = {name: part for name, part in parts.items() if name != "optimizer"}
        seen.optimizer = parts["optimizer"]
        parts["model"].register_forward_hook(note_call)
        restore(self, **parts)

    def note_state():
        state = {name: part.state_dict() for name, part in seen.parts.items()}
        seen.states.append(copy.deepcopy(state))

    def watched_steps(self, loader):
        note_state()
        for step in steps(self, loader):
            seen.batches += step.batches
            yield step
            note_state()

    monkeypatch.setattr(Run, "restore", watched_restore)
    monkeypatch.setattr(Run, "steps", watched_steps)
    return seen


def test_face(seen, tmp_path):
    head = ["--head", "cosface", "--scale", 2, "--margin", 0.2, "--focal-gamma", 30]
    rate = ["--schedule", "linear", "--lr", 0.08, "--warmup-epochs", 0, "--steps", 4]
    train_demo("face", *QUIET, *head, *rate, "--mean", 0.3, 0.3, 0.3, out=tmp_path, steps=2)
    (pixels, labels), centres = seen.batches[1], seen.states[1]["head"]["centres"]
    torch.testing.assert_close(seen.inputs[1], (pixels.movedim(3, 1) / 255 - 0.3) / 0.5)
    plain = PlainHead(*centres.shape, CosFace(2, 0.2), focal_gamma=30)
    plain.load_state_dict({"centres": centres})
    expected = plain(seen.outputs[1], labels).loss.item()
    assert history(tmp_path)[1]["loss"] == pytest.approx(expected, rel=1e-4)
    assert {round(group["lr"], 6) for group in seen.optimizer.param_groups} == {0.06}


def test_relabel_mixes_the_pooled_targets_as_it_mixes_the_images(seen, tmp_path):
    flags = ["--cutmix", 1, "--cutmix-off-epochs", 0, "--label-smoothing", 0.1]
    train_demo("relabel", *QUIET, *flags, "--mean", 0, 0, 0, "--std", 1, 1, 1, out=tmp_path)
    for batch, mixed, logits, row in zip(
        seen.batches, seen.inputs, seen.outputs, history(tmp_path), strict=True
    ):
        pixels = blend(batch.pixels.float(), batch.jitter) / 255 + batch.light[:, None, None]
        images = pixels.movedim(3, 1)
        shares = ((mixed[:, None] - images).abs().amax(2) < 1e-5).float().mean((2, 3))
        torch.testing.assert_close(shares.sum(1), torch.ones(6))
        assert shares.diagonal().min() < 1
        targets = shares @ pool_labels(batch.maps, batch.boxes, logits.shape[1])
        expected = F.cross_entropy(logits, targets, label_smoothing=0.1).item()
        assert row["loss"] == pytest.approx(expected, rel=1e-5)


def test_htr_weighs_each_line_alike_and_averages_by_the_step(seen, tmp_path):
    write_lines(tmp_path / "lines", ["x" * length + "o" for length in (1, 1, 1, 2, 6, 7)])
    (recipe := tmp_path / "tiny.py").write_text(TINY_LINE_RECIPE)
    train_demo("htr", *QUIET, "--cfg", recipe, "--data", tmp_path / "lines", out=tmp_path / "run")
    stacks = seen.batches[0]
    assert len({len(stack.lengths) for stack in stacks}) > 1
    pairs = zip(seen.outputs, stacks, strict=False)
    lines = torch.cat([ctc_losses(logits, s.targets, s.lengths) for logits, s in pairs])
    assert history(tmp_path / "run")[0]["loss"] == pytest.approx(lines.sum().item() / 6, rel=1e-5)
    before, after = seen.states[2:]
    expected = before["average"]["output.kernel"].lerp(after["model"]["output.kernel"], 9 / 11)
    torch.testing.assert_close(after["average"]["output.kernel"], expected, rtol=0, atol=1e-7)


def test_deepfake_degrades_its_second_pass_and_moves_the_centres_in_both(seen, tmp_path):
    train_demo("deepfake", *QUIET, "--augmented-weight", 1, out=tmp_path, steps=1)
    (_, labels), (images, degraded) = seen.batches[0], seen.inputs
    assert (images != degraded).flatten(1).any(1).all() and (labels == 0).any()
    centres = seen.states[0]["model"]["independence.centres"]
    for each in seen.outputs:
        centres = centres + 0.05 * (each.regional - centres)[labels == 0].sum(0) / 6
    torch.testing.assert_close(seen.states[1]["model"]["independence.centres"], centres)


def test_video_ssl_queues_the_long_clips_and_assigns_with_them(seen, tmp_path):
    flags = ["--queue-length", 6, "--queue-epoch", 0, "--short-clips", 2, "--spread-weight", 0]
    train_demo("video_ssl", *QUIET, *flags, out=tmp_path, steps=2)
    queued = seen.states[1]["queue"]["embeddings"]
    torch.testing.assert_close(queued, seen.outputs[0][:, :2])
    prototypes = seen.states[1]["model"]["prototypes"]
    cfg = config_from_checkpoint(VideoConfig, checkpoint(tmp_path), tmp_path)
    expected = build_criterion(cfg, 0)(seen.outputs[1] @ prototypes.T, queued @ prototypes.T)
    assert history(tmp_path)[1]["loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.guard
@pytest.mark.parametrize(
    "demo",
    [
        "face --backbone mobilefacenet --head arcface --lr 0.0001",
        "relabel",
        "htr",
        "deepfake --network backbone --dropout 0",
    ],
    ids=lambda demo: demo.split()[0],
)
def test_three_ranks_train_as_one_does_with_three_micro_batches(demo, tmp_path):
    """Without dropout. GOCA's assignment spans the ranks: tests/video_ssl/on_ranks.py has that."""
    task, *flags = demo.split()
    flags += [*QUIET, "--max-steps", 3, "--batch-size", 12, "--workers", 0, "--val-data"]
    run(f"{task}/train.py", *flags, "--out", tmp_path / "three", ranks=3)
    run(f"{task}/train.py", *flags, "--out", tmp_path / "one", "--accumulate", 3)
    one, three = ([row["loss"] for row in history(tmp_path / n)] for n in ("one", "three"))
    assert len(one) == 3 and one == pytest.approx(three, rel=1e-4)
