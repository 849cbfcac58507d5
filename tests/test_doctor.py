"""./launch.sh doctor."""

import re
import sys
import time

import pytest
import torch

from common.data import StepLoader
from tools import doctor, trial_run

from .pretend_gpu import pretend_gpu
from .processes import ROOT, TASKS, run, run_command

pytestmark = pytest.mark.filterwarnings("ignore:.*found in sys.modules")


@pytest.fixture
def examine(tmp_path, monkeypatch, capsys):
    """The report's lines by their labels. Nothing may be left in the working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("common.run.Run", trial_run.Run)  # so that it is put back
    monkeypatch.setattr(trial_run, "_ENOUGH_STEPS", 3)

    def report(task, *flags):
        doctor.examine_recipe(ROOT / task / "train.py", ["--workers", "0", *map(str, flags)])
        assert not list(tmp_path.iterdir())
        facts, advice = capsys.readouterr().out.split("\nAdvice:\n")
        lines = {line[:13].strip(): line[13:] for line in facts.splitlines()}
        return lines | {"advice": " ".join(advice.split())}

    return report


def numbers(text):
    return [float(each.replace(",", "")) for each in re.findall(r"\d[\d,]*\.?\d*", text)]


@pytest.mark.parametrize(
    "task", [pytest.param(t, marks=[] if t == "deepfake" else pytest.mark.slow) for t in TASKS]
)
def test_the_whole_runs_time_follows_from_the_loaders_and_the_steps_speed(task, examine):
    report = examine(task, "--batch-size", 6, "--steps", 10**9, "--device", "cpu")
    assert torch.__version__ in report["versions"] and "core(s)" in report["rank 0"]
    seconds = sum(6e9 / numbers(report[name])[0] for name in ("loader", "step"))
    assert report["whole run"].endswith("days for 1,000,000,000 steps, without validation")
    assert numbers(report["whole run"])[0] == pytest.approx(seconds / 86_400, rel=0.02)
    assert numbers(report["peak memory"])[0] > 0.1 and "No GPU is in use" in report["advice"]


def test_a_slow_loader_and_a_folder_that_cannot_be_made_get_advice(examine, monkeypatch):
    load = StepLoader._load
    monkeypatch.setattr(StepLoader, "_load", lambda *a: time.sleep(0.25) or load(*a))
    report = examine("relabel", "--batch-size", 2, "--out", ROOT / "LICENSE/run")
    assert numbers(report["loader"])[0] <= 2 / 0.25
    assert "The step waits for data" in report["advice"] and "another --out" in report["advice"]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_compared_with_float32_from_the_same_state(examine, precision):
    report = examine("face", "--batch-size", 4, "--lr", 1e-6, "--precision", precision)
    loss, _, exact_loss, _, length, cosine = numbers(report["precision"])
    assert loss != exact_loss and loss == pytest.approx(exact_loss, rel=0.02)
    assert length == pytest.approx(1, abs=0.05) and 0.9 < cosine <= 1
    assert "Use --precision fp32" not in report["advice"]


def test_it_times_the_precision_that_auto_chooses(examine, monkeypatch):
    monkeypatch.setattr("common.run.choose_precision", lambda *_: "bf16")
    monkeypatch.setattr("common.run.has_bf16", lambda _: True)
    assert examine("relabel", "--batch-size", 4)["step"].endswith("in bf16")


def test_a_gradient_that_turns_gets_advice_though_the_losses_agree(examine, monkeypatch):
    backward = trial_run.TrialRun.backward

    def turned(run, loss):
        backward(run, loss if run._tried.name == "fp32" else 2 * loss.detach() - loss)

    monkeypatch.setattr(trial_run.TrialRun, "backward", turned)
    report = examine("relabel", "--batch-size", 4, "--lr", 1e-6, "--precision", "bf16")
    assert "the gradient points elsewhere" in report["advice"] and "is far" not in report["advice"]


@pytest.mark.skipif(not torch.version.cuda or torch.cuda.is_available(), reason="a pretend GPU")
def test_on_gpus_it_reports_the_card_its_memory_and_half_precision(examine):
    with pretend_gpu(ranks=2):
        report = examine("relabel", "--batch-size", 4, "--precision", "fp32")
    assert "cuda:0 is a pretend GPU with 80 GB" in report["rank 1"] and "NCCL" in report["versions"]
    assert "of 80 GB on a GPU" in report["peak memory"]
    assert " in bf16 and " in report["precision"]


def test_two_ranks_time_an_all_reduce(tmp_path):
    output = run(ROOT / "tools/doctor.py", ranks=2, cwd=tmp_path)
    assert re.search(r"rank 1 .*\nversions .*\nall-reduce .* GB/s\n\nAdvice:\n", output)


def test_a_job_that_would_fail_fails_here(tmp_path):
    flags = [ROOT / "face/train.py", "--data", "nowhere"]
    output = run(ROOT / "tools/doctor.py", *flags, ranks=2, succeeds=False, cwd=tmp_path)
    assert output.splitlines()[-1].startswith("error: No file or folder nowhere")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_launcher_examines_a_recipe_on_two_ranks(tmp_path):
    env = {"PYTHON": sys.executable, "NPROC": "2"}
    output = run_command([ROOT / "launch.sh", "doctor", "face"], cwd=tmp_path, env=env)
    assert all(f"\n{label} " in output for label in ("rank 1", "all-reduce", "loader", "step"))
    assert not list(tmp_path.iterdir())
