"""The GPU path, on a pretend GPU."""

import contextlib
from unittest import mock

import pytest
import torch

from benchmarks.launches import RECIPES, audit_recipe, compare, recipe_headers
from common import distributed
from common.run import Run
from common.runtime.timing import TrainingProgress
from common.script import describe_error

from .pretend_gpu import pretend_gpu
from .pretend_gpu.audit import audit
from .processes import TASKS, checkpoint, summary

pytestmark = pytest.mark.skipif(
    not torch.version.cuda or torch.cuda.is_available(), reason="needs torch for CUDA, and no GPU"
)
TORCHS_OWN = "torch's ctc_loss"


def our_waits(found):
    return [cause for cause in found.waits if not cause.startswith(TORCHS_OWN)]


def slow_if(condition, *values):
    return pytest.param(*values, marks=[pytest.mark.slow] * condition)


@pytest.mark.parametrize(
    ("task", "recipe", "ranks"), [slow_if(each[::2] != ("relabel", 8), *each) for each in RECIPES]
)
def test_a_papers_step_never_waits_and_launches_no_more_than_the_plain_loop(
    task, recipe, ranks, tmp_path
):
    ours, plain = compare(task, recipe, ranks, tmp_path)
    assert our_waits(ours) == []
    assert ours.counts["host collectives"] == 1  # the vote, which nobody waits for
    assert 500 < ours.counts["launches"] <= 1.05 * plain
    assert ours.counts["gradient MB"] > 10
    # LARC gives each weight a rate of its own.
    slow = ["_foreach_mul_ launches once for each tensor"] if task == "video_ssl" else []
    assert [cause.rpartition(": ")[2] for cause in ours.slow] == slow
    assert bool(ours.not_repeatable) == (task in ("htr", "deepfake"))  # as docs/training.md says
    assert (ours.cfg.precision == "fp32") == (task in ("video_ssl", "htr"))
    assert ours.peak_bytes < 32e9


@pytest.mark.slow
@pytest.mark.parametrize(("task", "recipe", "ranks", "stated"), recipe_headers())
def test_a_recipe_never_waits_and_holds_what_its_header_says(task, recipe, ranks, stated, tmp_path):
    found = audit_recipe(task, recipe, ranks, tmp_path)
    assert found.peak_bytes / 1e9 == pytest.approx(stated, rel=0.1) and stated < 32
    assert our_waits(found) == []


@pytest.mark.parametrize(
    "flags",
    [
        *(slow_if(task not in ("face", "relabel"), task) for task in TASKS),
        "face --sample-rate 0.2 --accumulate 2 --precision fp16 --exchange-precision bf16",
        "face --head adaface --optimizer adamw --sample-rate 0.5 --ema 0.9 --clip-norm 5",
        "relabel --cutmix 1 --cutmix-off-epochs 0 --optimizer adamw --sync-bn --mixup 1 "
        "--own-label 0.1",
        "relabel --optimizer adamp --activation-checkpointing blocks",
        slow_if(True, "deepfake --self-blend"),
        slow_if(True, "deepfake --agda pointwise --precision fp16"),
        slow_if(True, "video_ssl --queue-length 24 --precision fp16 --optimizer sgd"),
        slow_if(True, "video_ssl --queue-length 24 --precision bf16"),
    ],
)
def test_a_demo_trains_validates_and_saves_on_two_gpus(flags, tmp_path):
    task, *flags = flags.split()
    assert our_waits(audit(task, 2, tmp_path, *flags, whole=True)) == []
    assert summary(tmp_path / "run")["last"]["count"] > 0
    assert {tensor.device.type for tensor in checkpoint(tmp_path / "run")["model"].values()} == {
        "cpu"
    }


@pytest.mark.slow
def test_in_fp16_larc_waits_once_to_hear_of_an_overflow(tmp_path):
    """Only a fused optimizer can skip a step without telling the host, and timm's is not fused."""
    ((cause, count),) = audit("video_ssl", 2, tmp_path, "--precision", "fp16").waits.items()
    assert cause.startswith("common/") and cause.endswith("reads a value") and count == 1


@pytest.mark.parametrize("flags", [[], ["--deterministic"], ["--deterministic", "--anyway"]])
def test_deterministic_makes_attention_repeat_and_starts_no_compiler(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", mock.Mock(side_effect=AssertionError))
    found = audit("relabel", 2, tmp_path, "--model", "timm/test_vit", *flags)
    assert found.not_repeatable == (set() if flags else {"attention"})


@pytest.mark.slow
def test_deterministic_computes_ctc_where_it_repeats(tmp_path):
    assert audit("htr", 1, tmp_path, "--deterministic").not_repeatable == set()


@pytest.mark.parametrize(
    ("flags", "kernel"),
    [
        ("deepfake", "_adaptive_avg_pool2d"),
        slow_if(
            True,
            "video_ssl --backbone s3d --crop-size 64 --short-side 64 64 --long-frames 8 "
            "--short-frames 8",
            "max_pool3d",
        ),
    ],
)
def test_deterministic_refuses_by_name_what_cannot_repeat(flags, kernel, tmp_path):
    task, *flags = flags.split()
    with pytest.raises(RuntimeError) as error:
        audit(task, 1, tmp_path, "--deterministic", *flags)
    assert describe_error(error.value).startswith(f"--deterministic cannot make {kernel}")
    assert audit(task, 1, tmp_path, "--deterministic", "--anyway", *flags).not_repeatable


def test_sync_bn_keeps_timms_activations_in_a_run(tmp_path, monkeypatch):
    prepared, prepare = [], Run.prepare
    monkeypatch.setattr(
        Run, "prepare", lambda *a, **k: prepared.append(prepare(*a, **k)) or prepared[-1]
    )
    audit("relabel", 2, tmp_path, "--model", "timm/test_efficientnet", "--sync-bn")
    assert type(prepared[0].bn1).__name__ == "SyncedBatchNormAct"


@pytest.mark.parametrize(("share", "warnings"), [(0.5, 1), (0.05, 0)])
def test_a_run_says_once_that_its_gpus_wait_for_data(
    share, warnings, tmp_path, monkeypatch, caplog
):
    speed = {"samples_per_second": 1.0, "data_wait": share}
    monkeypatch.setattr(TrainingProgress, "speed", lambda _: speed)
    audit("face", 1, tmp_path, "--log-every", 1, "--max-steps", 4, "--val-data", whole=True)
    assert caplog.text.count("The GPUs wait for data: rank 0 spent 50%") == warnings
    assert "core(s) and 0 loader worker(s)" in caplog.text
    assert "Without loader workers" in caplog.text


def test_a_run_with_cuda_graphs_drops_them_before_nccl_ends(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(torch.compiler, "reset", lambda: calls.append("reset"))
    group = distributed.process_group

    @contextlib.contextmanager
    def watched(*arguments):
        with group(*arguments) as device:
            yield device
            calls.append("end")

    monkeypatch.setattr(distributed, "process_group", watched)
    flags = ["--compile", "--compile-mode", "reduce-overhead", "--val-data"]
    audit("relabel", 2, tmp_path, *flags, whole=True)
    assert calls == ["reset", "end"]


@pytest.mark.parametrize(
    ("task", "advice"), [("relabel", "--accumulate"), ("video_ssl", "--queue-length")]
)
def test_a_full_gpu_gets_advice_that_suits_the_task(task, advice, tmp_path, monkeypatch):
    monkeypatch.setattr(
        Run, "prepare", mock.Mock(side_effect=torch.OutOfMemoryError("Tried 2 GiB"))
    )
    with pytest.raises(torch.OutOfMemoryError) as caught:
        audit(task, 1, tmp_path)
    message = describe_error(caught.value)
    assert advice in message and "--activation-checkpointing" in message and "2 GiB" in message
    assert ("--accumulate" in message) == (task == "relabel")


def test_the_pretend_gpu_catches_what_a_real_one_would():
    with pretend_gpu() as gpu:
        x = torch.ones(2, 3, 4, 4, device="cuda")
        with pytest.raises(RuntimeError, match="mixes CPU and CUDA"):
            x + torch.ones(4)
        weight = torch.nn.Parameter(x.contiguous(memory_format=torch.channels_last))
        weight.grad = x
        with pytest.raises(RuntimeError, match="strides differ"):
            torch.optim.SGD([weight], fused=True).step()
        gpu.clear()
        (x.view(-1) * 2).sum().item(), x.cpu(), x[x > 0], torch.ones(250).to("cuda")
    causes = sorted(cause.rpartition(": ")[2] for cause in gpu.waits)
    assert causes == [
        *("copies to the host", "indexes with a mask", "reads a value", "uploads and blocks")
    ]
    assert all(cause.startswith("tests/test_gpu_path.py") for cause in gpu.waits)
    assert (gpu.counts["launches"], gpu.counts["uploaded MB"]) == (5, 0.001)
