"""What makes every task's step fast: it compiles whole, and never waits for the device."""

import importlib

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from common.config import load_config
from common.errors import UserError
from common.run import Run
from deepfake import agda
from deepfake.independence import IndependenceLoss
from face.heads import MARGINS, Head
from relabel.label_pooling import pool_labels
from video_ssl.goca import SwappedPrediction, prototype_spread_loss

from .processes import TASKS, history, run, run_fresh, summary

# Each demo, with the options that lead into further code.
DEMOS = [
    *([task] for task in TASKS),
    ["face", "--sample-rate", 0.2, "--accumulate", 2],
    ["relabel", "--cutmix", 1, "--cutmix-off-epochs", 0, "--optimizer", "adamw"],
    ["deepfake", "--agda", "pointwise"],
    ["video_ssl", "--queue-length", 6, "--learn-prototypes", "--spread-weight", 1],
]
every_demo = pytest.mark.parametrize("demo", DEMOS, ids=lambda demo: "".join(map(str, demo[:2])))


def train_demo(task, *flags, out, steps=3):
    script = importlib.import_module(f"{task}.train")
    flags += ("--max-steps", steps, "--batch-size", 6, "--workers", 0, "--out", out, "--val-data")
    script.train(load_config(script.Config, script.demo_data, list(map(str, flags))))


def watch_steps(monkeypatch, begin, end):
    """Call these around the body of train.py's loop, from its second step on."""
    steps = Run.steps

    def watched(self, loader):
        for step in steps(self, loader):
            if step.index:
                begin()
            yield step
            if step.index:
                end()

    monkeypatch.setattr(Run, "steps", watched)


class Calls(TorchFunctionMode):
    """Calls that move values between the host and the device."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        uploads = name in ("tensor", "as_tensor") and "device" in kwargs
        if uploads or name in ("tolist", "numpy", "cpu", "new_tensor"):
            self.waits.append(name)
        return function(*args, **kwargs)


class Operations(TorchDispatchMode):
    """Operations that read a value, or whose result's size depends on one."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, tags = str(operation), set(operation.tags)
        depends = tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if name.startswith("aten.index."):
            depends = any(index is not None and index.dtype == torch.bool for index in args[1])
        if (depends or "_coalesce." in name) and "ctc_loss" not in name:
            self.waits.append(name)
        return operation(*args, **kwargs or {})


def audit_steps(monkeypatch):
    waits = []
    modes = [Calls(waits), Operations(waits)]
    watch_steps(
        monkeypatch,
        lambda: [mode.__enter__() for mode in modes],
        lambda: [mode.__exit__(None, None, None) for mode in reversed(modes)],
    )
    return waits


@every_demo
def test_a_step_does_nothing_that_would_wait_for_a_gpu(demo, tmp_path, monkeypatch):
    waits = audit_steps(monkeypatch)
    train_demo(*demo, "--device", "cpu", out=tmp_path)
    assert waits == []


def test_that_audit_sees_a_step_that_waits(tmp_path, monkeypatch):
    waits = audit_steps(monkeypatch)
    monkeypatch.setattr(Run, "log", lambda _, loss=None, **rest: loss is None or loss.item())
    train_demo("face", "--device", "cpu", out=tmp_path, steps=2)
    assert waits == ["aten._local_scalar_dense.default"]


@pytest.fixture
def whole_graphs(monkeypatch):
    """--compile fails at any graph break. It traces, but generates no code."""
    torch.compiler.reset()
    graphs, compile_ = {"network": [], "loss": []}, torch.compile

    def tracing(kind, **options):
        def backend(graph, _, **__):
            graphs[kind].append(graph)
            return graph

        return lambda function, **ours: compile_(function, backend=backend, **options, **ours)

    def compile_in_place(module, **options):
        module._compiled_call_impl = tracing("network", fullgraph=True)(
            module._call_impl, **options
        )

    monkeypatch.setattr(torch.nn.Module, "compile", compile_in_place)
    monkeypatch.setattr(torch, "compile", tracing("loss"))
    return graphs


@pytest.mark.parametrize(
    "demo",
    [
        *([task] for task in TASKS),
        ["htr", "--activation-checkpointing", "blocks"],
        *(
            pytest.param(demo.split(), marks=pytest.mark.slow)
            for demo in (
                *(f"face --backbone {name}" for name in ("ir_se_50", "mobilefacenet", "resnet_50")),
                "face --backbone iresnet_18",
                "relabel --model resnet50",
                *(f"deepfake --backbone {name}" for name in ("efficientnet_b0", "xception")),
                "video_ssl --backbone r2plus1d_18",
            )
        ),
    ],
    ids=" ".join,
)
@pytest.mark.slow
def test_a_network_compiles_once_and_whole_and_so_do_the_losses(demo, tmp_path, whole_graphs):
    train_demo(*demo, "--device", "cpu", "--compile", out=tmp_path)
    assert len(whole_graphs["network"]) == 1
    # htr's is traced once more, when the transcripts' lengths turn out to vary.
    assert len(whole_graphs["loss"]) == {"relabel": 2, "htr": 2, "deepfake": 3}.get(demo[0], 1)


def test_the_compile_mode_reaches_the_network_and_the_loss(tmp_path, monkeypatch):
    modes = []
    monkeypatch.setattr(torch, "compile", lambda function, mode: modes.append(mode) or function)
    flags = ["--device", "cpu", "--compile", "--compile-mode", "reduce-overhead"]
    train_demo("face", *flags, out=tmp_path, steps=1)
    assert modes == ["reduce-overhead"] * 2
    with pytest.raises(UserError, match="Use max-autotune-no-cudagraphs"):
        train_demo("face", *flags, "--accumulate", 3, out=tmp_path)


def losses():
    """Each with its arguments. The first one gets the gradient."""
    labels, unit = torch.tensor([0, 1, 1, 3]), torch.nn.functional.normalize
    for margin in MARGINS.values():
        for options in ({}, {"sharded": False}, {"sample_rate": 0.5}):
            head = Head(20, 8, margin(), focal_gamma=2, **options)
            yield head, torch.randn(4, 8), labels
    maps = torch.stack([torch.randn(4, 2, 3, 3), torch.ones(4, 2, 3, 3)], dim=1)
    yield pool_labels, maps, torch.tensor([[0.1, 0.2, 0.7, 0.9]] * 4), 5
    yield IndependenceLoss(3, 5), torch.randn(4, 3, 5), labels
    yield agda.match_loss, torch.randn(4, 4, 5), torch.randn(4, 4, 5), labels
    yield SwappedPrediction(), torch.rand(2, 3, 4, 5), torch.rand(2, 2, 6, 5)
    yield prototype_spread_loss, unit(torch.randn(5, 3))


@pytest.mark.parametrize(
    "number",
    [
        pytest.param(n, marks=[pytest.mark.slow] * (0 < n < 3 * len(MARGINS)))
        for n in range(len(list(losses())))
    ],
)
def test_a_loss_compiles_whole_to_the_same_value_and_gradient(number):
    torch.compiler.reset()
    results = []
    for compiles in (False, True):
        torch.manual_seed(0)
        loss, first, *rest = list(losses())[number]
        loss = torch.compile(loss, fullgraph=True, backend="aot_eager") if compiles else loss
        value = loss(first.requires_grad_(), *rest)
        value = value[0] if isinstance(value, tuple) else value.square().sum()
        value.backward()
        results.append((value, first.grad))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_generated_code_trains_and_validates(task, tmp_path):
    flags = ["--steps", 2, "--batch-size", 6, "--log-every", 1, "--compile", "--out", tmp_path]
    run(f"{task}/train.py", *flags, ranks=2)
    assert summary(tmp_path)["status"] == "finished" and summary(tmp_path)["last"]["loss"] > 0


@pytest.mark.gpu
@every_demo
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_step_never_synchronises_a_gpu(demo, precision, tmp_path, monkeypatch):
    if (demo[0], precision) == ("video_ssl", "fp16"):  # LARC waits there: see test_gpu_path.py
        demo = [*demo, "--optimizer", "sgd", "--lr", 0.01]
    mode, ctc_loss = torch.cuda.set_sync_debug_mode, torch.nn.functional.ctc_loss

    def exempt_ctc(log_probabilities, *arguments, **options):
        before = torch.cuda.get_sync_debug_mode()
        mode("default")
        losses = ctc_loss(log_probabilities, *arguments, **options)
        mode(before)
        losses.register_hook(lambda _: mode("default"))
        log_probabilities.register_hook(lambda _: mode(before))
        return losses

    monkeypatch.setattr(torch.nn.functional, "ctc_loss", exempt_ctc)
    watch_steps(monkeypatch, lambda: mode("error"), lambda: mode("default"))
    try:
        train_demo(*demo, "--device", "cuda", "--precision", precision, out=tmp_path, steps=4)
    finally:
        mode("default")
    assert summary(tmp_path)["step"] == 4


@pytest.mark.gpu
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    "flags",
    [
        *("--precision bf16", "--precision fp16 --exchange-precision bf16"),
        *("--compile", "--compile --compile-mode reduce-overhead"),
    ],
)
def test_a_demo_learns_on_up_to_two_gpus(task, flags, tmp_path):
    """Two ranks use NCCL. One card can only show that it starts: see the next test."""
    ranks = min(2, torch.cuda.device_count())
    more = ["--device", "cuda", "--steps", 200, "--log-every", 20, "--out", tmp_path]
    run_fresh(f"{task}/train.py", *flags.split(), *more, ranks=ranks, gpus=True)
    first, *_, last = history(tmp_path, "train")
    assert last["loss"] < first["loss"]


@pytest.mark.gpu
def test_nccl_and_gloo_work_side_by_side():
    assert "holds" in run_fresh("-m", "tests.common.on_gpus", ranks=1, gpus=True)
