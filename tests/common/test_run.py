import errno
import json
import os
import shutil
import signal
import zipfile
from unittest import mock

import pytest
import torch

from common.checkpoint import save_checkpoint
from common.errors import UserError
from tests.processes import (
    assert_same_bits,
    checkpoint,
    command,
    history,
    logged_step,
    our_errors,
    run,
    started,
    summary,
    wait_for_step,
    wait_until,
)

from . import toy

TOY = ("-m", "tests.common.toy")


def train(out, **options):
    """100 samples in batches of 24: three epochs of four steps."""
    toy.train(toy.Config(**{"out": out, "log_every": 1, "device": "cpu"} | options))
    return out


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return train(tmp_path_factory.mktemp("undisturbed"), val_fraction=0.1)


def test_a_finished_run_leaves_the_whole_folder(undisturbed):
    for name in ("log.txt", "curves.png", "checkpoints/best.pt", "checkpoints/previous.pt"):
        assert (undisturbed / name).stat().st_size
    assert any((undisturbed / "tensorboard").iterdir())
    assert "common/run.py" in zipfile.ZipFile(undisturbed / "source.zip").namelist()
    config = json.loads((undisturbed / "config.json").read_text())
    assert config["config"]["batch_size"] == 24
    assert torch.__version__.startswith(config["versions"]["torch"].split("+")[0])
    assert [row["step"] for row in history(undisturbed, "train")] == list(range(1, 13))
    assert [(r["step"], r["epoch"]) for r in history(undisturbed, "val")] == [
        (4, 1),
        (8, 2),
        (12, 3),
    ]
    assert summary(undisturbed)["status"] == "finished"
    assert summary(undisturbed)["last"]["loss"] == history(undisturbed, "val")[-1]["loss"]
    last = checkpoint(undisturbed)
    assert (last["format_version"], last["task"], last["step"]) == (1, "toy", 12)
    assert last["classes"] == ["a", "b", "c"]
    assert checkpoint(undisturbed, "previous.pt")["step"] == 8


@pytest.mark.curves
@pytest.mark.parametrize("stop", [0, 1, 6, 8])
def test_a_stop_at_any_step_changes_no_bit_and_no_metric(undisturbed, tmp_path, stop):
    train(tmp_path, val_fraction=0.1, max_steps=stop)
    assert (summary(tmp_path)["status"], summary(tmp_path)["step"]) == ("stopped", stop)
    assert len(history(tmp_path, "val")) == stop // 4
    assert (tmp_path / "curves.png").exists()
    assert (tmp_path / "checkpoints/best.pt").exists()
    train(tmp_path, val_fraction=0.1, workers=2, validate_every=4)
    assert_same_bits(checkpoint(tmp_path), checkpoint(undisturbed), "model", "optimizer")
    assert history(tmp_path) == history(undisturbed)


def test_a_signal_saves_within_the_step(undisturbed, tmp_path):
    train(tmp_path, val_fraction=0.1, signal_at=4)
    assert (summary(tmp_path)["status"], checkpoint(tmp_path)["step"]) == ("interrupted", 5)
    train(tmp_path, val_fraction=0.1)
    assert_same_bits(checkpoint(tmp_path), checkpoint(undisturbed), "model", "optimizer")


def test_steps_lost_in_a_crash_are_not_logged_twice(undisturbed, tmp_path):
    with pytest.raises(UserError):
        train(tmp_path, val_fraction=0.1, fail_at=7)
    assert summary(tmp_path)["status"] == "failed"
    assert "point7" in summary(tmp_path)["error"]
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "ep')
    assert history(train(tmp_path, val_fraction=0.1)) == history(undisturbed)


def test_a_finished_run_is_left_as_it_is(undisturbed, tmp_path):
    folder = shutil.copytree(undisturbed, tmp_path / "moved")
    before = files_of(folder / "checkpoints")
    train(folder, val_fraction=0.1)
    assert files_of(folder / "checkpoints") == before
    assert summary(folder) == summary(undisturbed)


def test_best_follows_the_chosen_metric_and_snapshots_stay(tmp_path):
    options = {"val_fraction": 0.1, "best_metric": "score", "scores": (1, 3, 2), "keep_every": 2}
    train(tmp_path, max_steps=9, checkpoint_every=100, **options)
    train(tmp_path, **options)
    assert checkpoint(tmp_path, "best.pt")["step"] == summary(tmp_path)["best"]["step"] == 8
    assert [path.name for path in tmp_path.glob("*/epoch_*")] == ["epoch_0002.pt"]
    assert checkpoint(tmp_path, "epoch_0002.pt")["step"] == 8


def test_without_validation_there_is_no_best_and_the_log_says_so(tmp_path):
    train(tmp_path, max_steps=5)
    assert not (tmp_path / "checkpoints/best.pt").exists()
    assert "nothing is validated" in (tmp_path / "log.txt").read_text()


def test_the_clock_asks_for_checkpoints_too(tmp_path):
    with pytest.raises(UserError):
        train(tmp_path, checkpoint_minutes=0.0, fail_at=3)
    assert checkpoint(tmp_path)["step"] == 3


def test_accumulation_gives_the_whole_batchs_gradient(tmp_path):
    whole = checkpoint(train(tmp_path / "whole", plain=True))
    parts = checkpoint(train(tmp_path / "parts", plain=True, accumulate=4))
    torch.testing.assert_close(parts["model"], whole["model"])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_trains_and_resumes_exactly(undisturbed, tmp_path, precision):
    straight = checkpoint(train(tmp_path / "straight", precision=precision))
    train(tmp_path / "resumed", precision=precision, max_steps=5)
    resumed = checkpoint(train(tmp_path / "resumed", precision=precision))
    assert_same_bits(resumed, straight, "model", "optimizer")
    assert resumed["loss_scale"] == straight["loss_scale"]
    assert not torch.equal(
        straight["model"]["0.weight"], checkpoint(undisturbed)["model"]["0.weight"]
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.2, "seed": 1}, "--seed was 0 and is now 1; --lr was 0.1 and is now 0.2"),
        ({"resume": "never"}, "--resume never"),
        ({"size": 101}, "was 100 points, and is now 101 points"),
        ({"resume": "nowhere.pt"}, "nowhere.pt: no such file"),
    ],
)
def test_a_refused_resume_loses_nothing(undisturbed, tmp_path, change, message):
    folder = shutil.copytree(undisturbed, tmp_path / "run")
    before = files_of(folder)
    with pytest.raises(UserError, match=message):
        train(folder, val_fraction=0.1, **change)
    assert {path.name for path, now in files_of(folder).items() if now != before[path]} <= {
        "log.txt"
    }


def test_force_continues_with_changed_options(undisturbed, tmp_path):
    folder = shutil.copytree(undisturbed, tmp_path / "run")
    train(folder, val_fraction=0.1, epochs=4, force=True)
    assert checkpoint(folder)["step"] == 16


def test_a_resume_may_move_its_starting_weights_but_not_swap_them(tmp_path):
    for name, content in [("a", "one"), ("moved", "one"), ("b", "another")]:
        (tmp_path / name).write_text(content)
    train(tmp_path / "run", init=tmp_path / "a", max_steps=1)
    assert summary(train(tmp_path / "run", init=tmp_path / "moved", max_steps=2))["step"] == 2
    with pytest.raises(UserError, match="--init was"):
        train(tmp_path / "run", init=tmp_path / "b")


def test_resuming_a_file_into_a_new_folder_survives_a_requeue(undisturbed, tmp_path, caplog):
    source = str(train(tmp_path / "source", max_steps=3) / "checkpoints/last.pt")
    train(tmp_path / "new", resume=source, max_steps=7)
    train(tmp_path / "new", resume=source)
    assert "after step 7" in caplog.text
    assert_same_bits(checkpoint(tmp_path / "new"), checkpoint(undisturbed), "model")
    with pytest.raises(UserError, match="holds another run"):
        train(train(tmp_path / "other", max_steps=1), resume=source)


def test_a_new_folder_keeps_the_best_of_its_own_steps(tmp_path):
    options = {"val_fraction": 0.1, "best_metric": "score", "scores": (9, 2, 1)}
    source = train(tmp_path / "source", max_steps=5, **options) / "checkpoints/last.pt"
    new = train(tmp_path / "new", resume=str(source), **options)
    assert checkpoint(new, "best.pt")["step"] == summary(new)["best"]["step"] == 8


def test_a_run_can_go_back_to_its_own_earlier_checkpoint(tmp_path):
    train(tmp_path, keep_every=1)
    train(tmp_path, resume=str(tmp_path / "checkpoints/epoch_0001.pt"), max_steps=5)
    assert [row["step"] for row in history(tmp_path)] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("damage", ["truncated", "flipped"])
def test_a_damaged_last_checkpoint_falls_back_to_the_one_before(undisturbed, tmp_path, damage):
    last = train(tmp_path, max_steps=6) / "checkpoints/last.pt"
    content, weights = last.read_bytes(), checkpoint(tmp_path)["model"]["0.weight"].numpy()
    flipped = content.replace(weights.tobytes(), (-weights).tobytes())
    last.write_bytes(content[:-200] if damage == "truncated" else flipped)
    train(tmp_path)
    assert "previous.pt instead" in (tmp_path / "log.txt").read_text()
    assert_same_bits(checkpoint(tmp_path), checkpoint(undisturbed), "model")


def test_a_damaged_only_checkpoint_is_an_error_and_not_a_fresh_start(tmp_path):
    last = train(tmp_path, max_steps=2) / "checkpoints/last.pt"
    last.write_bytes(last.read_bytes()[:1000])
    with pytest.raises(UserError, match=r"last\.pt is truncated"):
        train(tmp_path)


def test_a_resume_names_the_code_that_changed(tmp_path, caplog):
    train(tmp_path, max_steps=1)
    with zipfile.ZipFile(tmp_path / "source.zip", "a") as archive:
        archive.writestr("common/removed.py", "")
    train(tmp_path, max_steps=2)
    assert "last started: common/removed.py." in caplog.text
    assert (tmp_path / "source_until_step_1.zip").exists()


def test_a_nan_between_log_lines_stops_the_run_without_saving(tmp_path):
    with pytest.raises(UserError, match=r"NaN or infinite by step 8.*still holds step 4"):
        train(tmp_path, nan_at=5, log_every=100)
    assert checkpoint(tmp_path)["step"] == 4
    assert summary(tmp_path)["status"] == "failed"


def test_an_unreadable_sample_is_replaced_counted_and_named_once(tmp_path):
    train(tmp_path, broken=(17,), workers=1, max_steps=9)
    train(tmp_path, broken=(17,))
    assert (tmp_path / "log.txt").read_text().count("point17 is damaged") == 1
    assert (summary(tmp_path)["status"], summary(tmp_path)["unreadable"]) == ("finished", 1)


@pytest.mark.parametrize(
    ("broken", "message"), [((3, 4), "2 of 100 .* more than 1%"), (range(100), "in a row")]
)
def test_too_many_unreadable_samples_stop_the_run(tmp_path, broken, message):
    with pytest.raises(UserError, match=message) as raised:
        train(tmp_path, broken=tuple(broken), workers=1)
    assert "Traceback" not in str(raised.value)


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"Cannot write .*file/run"):
        train(tmp_path / "file" / "run")


@pytest.mark.slow
def test_two_runs_cannot_share_a_folder_and_workers_outlive_a_signal(tmp_path):

    flags = ("--out", tmp_path, "--epochs", 10**6, "--workers", 2, "--checkpoint-every", 10**6)
    with started(command(*TOY, *flags)) as process:
        wait_for_step(process, tmp_path, 1)
        with pytest.raises(UserError, match="Another run is using"):
            train(tmp_path)
        os.killpg(process.pid, signal.SIGTERM)  # as a scheduler does: workers too
        output, _ = process.communicate(timeout=60)
    assert process.returncode == 0, output
    assert summary(tmp_path)["status"] == "interrupted"
    assert summary(tmp_path)["step"] == checkpoint(tmp_path)["step"]


def test_one_ranks_bad_input_ends_all_ranks_with_one_message(tmp_path):
    output = run(*TOY, "--out", tmp_path, "--fail-at", 5, ranks=2, succeeds=False, timeout=120)
    assert our_errors(output) == ["error: point7 is cursed. Remove it."]
    assert "toy.py" not in output  # no traceback of ours
    assert summary(tmp_path)["error"] == "point7 is cursed. Remove it."


@pytest.mark.slow
def test_one_ranks_nan_stops_all_ranks(tmp_path):
    output = run(*TOY, "--out", tmp_path, "--nan-at", 5, ranks=3, succeeds=False, timeout=120)
    (message,) = our_errors(output)
    assert "NaN" in message
    assert checkpoint(tmp_path)["step"] == 4


def test_each_rank_has_its_own_seed_in_each_step(tmp_path):
    assert "distinct draws: [6, 6, 6]" in run(
        "-m", "tests.common.seeds_on_ranks", tmp_path, ranks=3
    )


@pytest.mark.guard
def test_three_ranks_train_as_one_does(tmp_path):
    run(*TOY, "--out", tmp_path / "three", "--plain", "--accumulate", 2, ranks=3)
    alone = checkpoint(train(tmp_path / "one", plain=True))
    torch.testing.assert_close(checkpoint(tmp_path / "three")["model"], alone["model"])


@pytest.mark.slow
def test_a_compiled_run_trains_alike_and_stores_plain_names(tmp_path):
    compiled = checkpoint(train(tmp_path / "compiled", plain=True, val_fraction=0.1, compile=True))
    eager = checkpoint(train(tmp_path / "eager", plain=True))
    torch.testing.assert_close(compiled["model"], eager["model"])


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(
    tmp_path, monkeypatch
):
    def save_late(path, state, previous):
        if state["step"] == 4:
            wait_until(lambda: logged_step(tmp_path / "late") >= 7, timeout=60)
        save_checkpoint(path, state, previous)

    expected = checkpoint(train(tmp_path / "prompt", max_steps=4))
    monkeypatch.setattr("common.runtime.checkpointer.save_checkpoint", save_late)
    late = checkpoint(train(tmp_path / "late", max_steps=8, log_every=1), "previous.pt")
    assert_same_bits(late, expected, "model", "optimizer")


@pytest.mark.parametrize("max_steps", [8, 12])
def test_a_write_that_fails_behind_the_training_stops_it(tmp_path, max_steps):
    train(tmp_path, max_steps=4)
    (tmp_path / "checkpoints/.last.pt.partial").symlink_to("/dev/full")
    with pytest.raises(UserError, match=r"Cannot write .*last\.pt: No space left"):
        train(tmp_path, max_steps=max_steps)
    assert (checkpoint(tmp_path)["step"], summary(tmp_path)["status"]) == (4, "failed")


def test_a_file_system_without_locks_gets_a_warning_and_trains(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError(errno.ENOSYS, "no locks")))
    assert summary(train(tmp_path))["status"] == "finished"
    assert "cannot be locked" in caplog.text


def test_a_worker_that_outlives_its_killed_rank_does_not_keep_the_folder(tmp_path):
    killed = f"""
import os, pathlib, time
from common.files import locked_folder
with locked_folder(pathlib.Path({str(tmp_path)!r}), "run"):
    if os.fork():
        os._exit(0)
    print(os.getpid(), flush=True)
    time.sleep(60)
"""
    with started(command("-c", killed)) as rank:
        worker = int(rank.stdout.readline())
        try:
            rank.wait()
            assert summary(train(tmp_path))["status"] == "finished"
        finally:
            os.kill(worker, signal.SIGKILL)


def test_tensorboard_shows_each_step_once_after_a_crash(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    with pytest.raises(UserError):
        train(tmp_path, fail_at=7, log_every=1)
    board = events.EventAccumulator(str(train(tmp_path, log_every=1) / "tensorboard")).Reload()
    losses = [(row["step"], pytest.approx(row["loss"])) for row in history(tmp_path, "train")]
    assert [(each.step, each.value) for each in board.Scalars("train/loss")] == losses
