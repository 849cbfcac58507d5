import re
import shutil

import numpy as np
import pytest
import torch

from benchmarks.htr_plain import PlainNet
from common.config import config_from_recipe, load_config
from common.errors import UserError
from common.formats.images import write_image
from htr import evaluate
from htr.augmentation import Augmentation
from htr.formats.published import rename
from htr.options import Config
from htr.train import build_schedule
from htr.weights import load_model
from tests.copies import copy_of
from tests.processes import (
    ROOT,
    assert_same_bits,
    checkpoint,
    history,
    our_errors,
    run,
    store_run,
    summary,
)

from .conftest import draw_line, train_here, write_lines

STATE = ("model", "average", "optimizer")


@pytest.mark.guard
def test_three_ranks_resume_exactly_and_agree_with_accumulation(lines, line_recipe, tmp_path):
    # 27 lines make four steps an epoch, and some batches mix widths.
    def flags(out, *more):
        data = ["--cfg", line_recipe, "--data", lines, "--val-fraction", 0.78, "--warp", 2]
        steps = ["--steps", 9, "--log-every", 1, "--validate-every", 5, "--lr", 0.003]
        steps += ["--shear", 0.3, "--blur", 1, "--erase", 0.1]
        return [*data, *steps, "--out", tmp_path / out, *more]

    run("htr/train.py", *flags("straight"), ranks=3)
    shared, middle = history(tmp_path / "straight"), tmp_path / "straight/checkpoints/previous.pt"
    assert torch.load(middle)["step"] == 5
    resume = ["--resume", middle, "--activation-checkpointing", "blocks"]
    run("htr/train.py", *flags("resumed", *resume), ranks=3)
    straight = checkpoint(tmp_path / "straight")
    assert_same_bits(checkpoint(tmp_path / "resumed"), straight, *STATE)
    assert history(tmp_path / "resumed") == [row for row in shared if row["step"] > 5]
    assert not torch.equal(straight["model"]["output.kernel"], straight["average"]["output.kernel"])

    train_here(*flags("alone", "--accumulate", 3))
    alone = [row["loss"] for row in history(tmp_path / "alone")]
    assert alone == pytest.approx([row["loss"] for row in shared], rel=1e-3)


@pytest.mark.guard
def test_a_stopped_page_run_resumes_exactly_on_three_ranks(pages, tmp_path):
    flags = ["htr/train.py", "--data", pages, "--steps", 5, "--batch-size", 3, "--warp", 4, "--out"]
    run(*flags, tmp_path / "straight", ranks=3)
    run(*flags, tmp_path / "resumed", "--max-steps", 3, ranks=3)
    run(*flags, tmp_path / "resumed", ranks=3)
    assert_same_bits(checkpoint(tmp_path / "resumed"), checkpoint(tmp_path / "straight"), *STATE)


@pytest.mark.guard
def test_two_ranks_give_the_losses_of_one_with_accumulation(pages, tmp_path):
    flags = ["--data", pages, "--steps", 6, "--log-every", 1, "--batch-size", 8, "--warp", 3]
    run("htr/train.py", *flags, "--out", tmp_path / "two", ranks=2)
    run("htr/train.py", *flags, "--out", tmp_path / "one", "--accumulate", 2, ranks=1)
    one, two = ([row["loss"] for row in history(tmp_path / name)] for name in ("one", "two"))
    assert one == pytest.approx(two, rel=1e-4)


def test_the_log_describes_the_data_and_unknown_characters_are_errors(pages, tmp_path, caplog):
    other = write_lines(tmp_path / "other", ["ß§ß", "x" * 40])
    flags = [
        "--data",
        pages,
        "--val-data",
        pages,
        other,
        "--anyway",
        "--batch-size",
        4,
        "--steps",
        1,
    ]
    train_here(*flags, "--out", tmp_path / "run", "--workers", 1)
    assert "48 × 64 → 24 × 32 → 12 × 16 → 12 × 8 → 24 × 6 → 48 × 3" in caplog.text
    assert "11 characters: ' 0123456789'" in caplog.text
    assert "'ß' (U+00DF, 2×), '§' (U+00A7, 1×)" in caplog.text
    assert re.search(r"too long .*page 00-1\.png", caplog.text)
    (row,) = history(tmp_path / "run", "val")
    assert (row[f"{pages.name}/count"], row["other/count"]) == (8, 2)
    assert row["other/cer"] >= 1


def test_predictions_use_the_averaged_weights_and_the_stored_alphabet(line_model, page_model):
    stored = torch.load(line_model)
    assert stored["alphabet"] == "<oxé"
    assert torch.load(page_model)["alphabet"] == "\n0123456789"
    torch.testing.assert_close(load_model(line_model).state_dict(), dict(stored["average"]))


def test_empty_transcripts_train_even_when_they_fill_a_batch(line_recipe, tmp_path):
    data = write_lines(tmp_path / "data", ["", "", "", "ab"])
    flags = ["--data", data, "--val-data", data, "--anyway", "--batch-size", 1, "--steps", 4]
    train_here("--cfg", line_recipe, *flags, "--out", tmp_path / "run")
    assert summary(tmp_path / "run")["last"]["count"] == 4


@pytest.mark.parametrize(
    ("recipe", "option"),
    [("", "--unfold 5 24 6 6 59 3"), ("lines", "--width 236"), ("fixed", "--width 236")],
)
def test_a_long_transcript_is_named_with_a_setting_that_fits(recipe, option, line_recipe, tmp_path):
    data = write_lines(tmp_path / "data", ["ab", "abba"])
    (data / "page 00-1.txt").write_text("a" * 30)
    flags = ["--data", data, "--batch-size", 2, "--steps", 1]
    flags += ["--cfg", line_recipe] * bool(recipe)
    flags += ["--width", 100] * bool(recipe) + ["--pad-multiple", "None"] * (recipe == "fixed")
    with pytest.raises(UserError, match=r"page 00-1\.png \(needs 59 positions") as raised:
        train_here(*flags, "--out", tmp_path / "refused")
    assert not history(tmp_path / "refused")
    setting = re.search(r"use (--.*);", str(raised.value))[1]
    assert setting.startswith(option)
    train_here(*flags, *setting.split(), "--out", tmp_path / "fitted")
    train_here(*flags, "--skip-too-long", "--out", tmp_path / "skipped")
    assert history(tmp_path / "fitted")[0]["loss"] > history(tmp_path / "skipped")[0]["loss"]


def test_fine_tuning_keeps_the_rows_of_shared_characters(line_model, line_recipe, tmp_path):
    data = write_lines(tmp_path / "data", ["ax", "é!z"])
    start = ["--init", line_model, "--no-keep-alphabet", "--max-steps", 0, "--out", tmp_path]
    train_here("--cfg", line_recipe, "--data", data, *start)
    before, after = torch.load(line_model)["average"], checkpoint(tmp_path)
    assert after["alphabet"] == "!axzé"
    for name, tensor in after["average"].items():
        if name.startswith("output"):
            assert torch.equal(tensor[[0, 3, 5]], before[name][[0, 3, 4]])
        else:
            assert torch.equal(tensor, before[name])
    assert after["model"]["output.scale"][[1, 2, 4]].tolist() == [1, 1, 1]


def test_fine_tuning_keeps_the_old_alphabet_and_a_resume_its_own(line_model, line_recipe, tmp_path):
    data, start = write_lines(tmp_path / "data", ["ax", "z"]), shutil.copy(line_model, tmp_path)
    flags = ["--cfg", line_recipe, "--data", data, "--init", start, "--steps", 2, "--out"]
    train_here(*flags, tmp_path / "new", "--max-steps", 0)
    new, before = checkpoint(tmp_path / "new"), torch.load(line_model)["average"]
    assert new["alphabet"] == "<aoxzé"
    assert torch.equal(new["model"]["output.kernel"][[0, 1, 3, 4, 6]], before["output.kernel"])

    train_here(*flags, tmp_path / "old", "--max-steps", 1, "--no-keep-alphabet")
    released = checkpoint(tmp_path / "old")
    del released["config"]["keep_alphabet"]
    torch.save(released, tmp_path / "old/checkpoints/last.pt")
    (tmp_path / "last.pt").unlink()
    for name, alphabet in (("new", "<aoxzé"), ("old", "axz")):
        train_here(*flags, tmp_path / name)
        assert (checkpoint(tmp_path / name)["alphabet"], summary(tmp_path / name)["step"]) == (
            alphabet,
            2,
        )


def test_a_cramped_line_is_widened_and_named(line_recipe, tmp_path, caplog):
    data = write_lines(tmp_path / "data", ["ab", "abba"])
    (data / "page 00-1.txt").write_text("ab" * 20)
    train_here("--cfg", line_recipe, "--data", data, "--steps", 2, "--out", tmp_path / "run")
    assert re.search(r"are widened: .*page 00-1\.png", caplog.text)
    assert 0 < history(tmp_path / "run")[0]["loss"] < 1000


def test_a_models_spelling_holds_in_training_and_in_scoring(line_recipe, tmp_path):
    data = write_lines(tmp_path / "data", ["é ¶ ç", "ﬁa"])
    flags = ["--normalization", "NFKD", "--delete-characters", "¶\u0327", "--max-steps", 0]
    train_here("--cfg", line_recipe, "--data", data, *flags, "--out", tmp_path)
    assert checkpoint(tmp_path)["alphabet"] == " acefi\u0301"
    last, report = tmp_path / "checkpoints/last.pt", tmp_path / "report.html"
    evaluate.evaluate(evaluate.Options(checkpoint=last, data=(data,), report=report, device="cpu"))
    assert "e\u0301" in report.read_text("utf-8") and "¶" not in report.read_text("utf-8")


def test_a_run_from_before_an_option_keeps_its_recipes_former_value(pages, tmp_path):
    store_run(tmp_path, "htr", lr=0.01)
    flags = ["--cfg", "icdar2017", "--data", str(pages), "--out"]
    assert load_config(Config, args=[*flags, str(tmp_path)]).normalization == "NFC"
    assert load_config(Config, args=[*flags, str(tmp_path / "new")]).normalization == "NFKD"


@pytest.mark.parametrize("option", ["shear", "blur", "erase"])
def test_each_augmentation_changes_a_line_and_repeats(option):
    line = draw_line("xoxoxo")[..., None]
    augment = Augmentation(**{option: 0.9})
    first, again = (
        [augment(line.copy(), np.random.default_rng(n)) for n in range(6)] for _ in "12"
    )
    assert np.array_equal(first, again) and first[0].shape == line.shape
    assert 0.5 < np.abs(np.array(first, float) - line).mean() < 40


def test_an_edit_of_the_augmentation_changes_the_loss(pages, tmp_path):
    edit = ("augmentation.py", "        return pixels\n", "        return 255 - pixels\n")
    flags = ["--data", pages, "--steps", 1, "--batch-size", 4, "--workers", 0]
    run(copy_of("htr", tmp_path, edit) / "train.py", *flags, "--out", tmp_path / "edited")
    run("htr/train.py", *flags, "--out", tmp_path / "stock")
    edited, stock = (history(tmp_path / name)[0]["loss"] for name in ("edited", "stock"))
    assert edited != pytest.approx(stock, rel=1e-3)


def test_the_authors_weights_give_their_body_and_only_with_an_alphabet_their_output(
    lines, line_recipe, tmp_path
):
    theirs = PlainNet(config_from_recipe(Config, line_recipe).layout, classes=5).state_dict()
    torch.save({"model": {f"module.{k}": v for k, v in theirs.items()}}, tmp_path / "theirs.pth")
    (tmp_path / "alphabet.txt").write_text("<oxé", encoding="utf-8")
    flags = ["--cfg", line_recipe, "--data", lines, "--init", tmp_path / "theirs.pth"]
    for more in ([], ["--init-alphabet", tmp_path / "alphabet.txt"]):
        train_here(*flags, *more, "--max-steps", 0, "--out", out := tmp_path / f"run{len(more)}")
        ours = checkpoint(out)["model"]
        differing = [k for k, v in rename(theirs).items() if not torch.equal(v, ours[k])]
        assert differing == ([] if more else ["output.kernel"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "nowhere"], "No file or folder nowhere"),
        (["--data", "hebrew"], "right-to-left .* Pass --keep-line-breaks"),
        (["--data", "blank"], "Every transcript in blank is empty"),
        (["--data", "unpaired"], "has no transcript"),
        (["--pool", 0, 8], "name each of 0 to 7"),
        (["--narrow", 0], "one resize at most"),
        (["--height", 2], "leave nothing"),
        (["--multiplier", 0.01], "at least 2"),
        (["--unfold", 5, 0, 6], "--unfold"),
        (["--encoder", "residual", "--stages"], "--stages"),
        (["--encoder", "residual", "--unfold", 8, 9, 3], "layers from 0 to 7"),
        (["--pad-multiple", 16], "for lines"),
        (["--init", "other.pt"], "No weight in other.pt fits"),
    ],
)
def test_bad_input_is_named(pages, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "hebrew", ["a", "שלום"])
    write_lines(tmp_path / "blank", [""])
    write_image(tmp_path / "unpaired/a.png", draw_line("a"))
    torch.save({"weight": torch.ones(2)}, "other.pt")
    with pytest.raises(UserError, match=message):
        train_here("--data", pages, *flags)


def test_the_papers_rate_falls_every_second_step():
    schedule = build_schedule(Config(), total=300_000)
    rates = [schedule(step) for step in (0, 1, 2, 180_000)]
    assert rates == pytest.approx([0.01, 0.01, 0.01 * 10 ** (-1 / 90_000), 0.001], rel=1e-9)


@pytest.mark.slow
def test_a_renamed_copy_runs_the_demo_and_refuses_bad_input_on_every_rank(tmp_path):
    for name, copy in [("common", "common"), ("htr", "my_htr")]:
        shutil.copytree(ROOT / name, tmp_path / copy)
    run("my_htr/train.py", "--max-steps", 2, cwd=tmp_path)
    folder = tmp_path / "runs/my_htr/cfg"
    assert "This is demo data" in (folder / "log.txt").read_text().splitlines()[0]
    assert checkpoint(folder)["task"] == "htr"
    flags = ["--unfold", 6, 10, 3, "--out", "cramped"]
    (message,) = our_errors(run("my_htr/train.py", *flags, cwd=tmp_path, ranks=2, succeeds=False))
    assert "too long" in message


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["iam_lines", "iam_pages", "icdar2017"])
def test_a_full_size_recipe_takes_a_step(pages, tmp_path, recipe):
    flags = ["--cfg", ROOT / f"htr/configs/{recipe}.py", "--activation-checkpointing", "blocks"]
    train_here(*flags, "--data", pages, "--batch-size", 1, "--max-steps", 1, "--out", tmp_path)
    assert history(tmp_path)[0]["loss"] > 0
    shutil.rmtree(tmp_path / "checkpoints")  # up to a gigabyte
