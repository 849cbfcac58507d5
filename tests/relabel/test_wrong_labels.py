import csv
import json
import shutil

import numpy as np
import pytest
import torch

from common.errors import UserError
from common.formats.images import open_image, read_image, write_image
from relabel.dataset import in_fold, open_images
from relabel.teacher import Teacher, square
from relabel.weights import load_trained
from tests.processes import run

from .conftest import COLORS, train_here
from .test_prepare import all_maps, make


@pytest.fixture(scope="module")
def folds(tmp_path_factory):
    """Noisy colours, one of them in the wrong folder, and a teacher for each of two folds."""
    folder, rng = tmp_path_factory.mktemp("folds"), np.random.default_rng(0)
    for name, color in COLORS.items():
        for number in range(12):
            pixels = (color + rng.normal(0, 30, (16, 16, 3))).clip(0, 255).astype(np.uint8)
            write_image(folder / f"data/{name}/{name}{number}.png", pixels)
    (folder / "data/red/red0.png").rename(folder / "data/blue/red0.png")
    flags = ["--data", folder / "data", "--image-size", 16, "--steps", 30, "--lr", 0.02]
    flags += ["--validate-every", 30, "--checkpoint-every", 30, "--folds", 2]
    for fold in (1, 2):
        train_here(*flags, "--fold", fold, "--out", folder / f"teachers/{fold}")
    return folder


def test_folds_share_each_class_and_cover_every_image_once(quarters):
    files = open_images(quarters / "train")
    masks = [in_fold(files, fold, 3) for fold in (1, 2, 3)]
    assert (np.sum(masks, 0) == 1).all()
    assert {count for mask in masks for count in np.bincount(files.labels[mask])} == {2, 3}


def test_each_image_is_labelled_by_the_teacher_that_has_not_seen_it(folds, tmp_path):
    out = make(folds / "data", tmp_path, teacher=str(folds / "teachers"), batch_size=7)
    files, maps = open_images(folds / "data"), all_maps(out, folds / "data")
    pixels = torch.from_numpy(np.stack([square(open_image(files.path(i)), 16) for i in range(48)]))
    for fold in (1, 2):
        classifier = load_trained(folds / f"teachers/{fold}/checkpoints/last.pt")
        unseen = in_fold(files, fold, 2)
        expected = Teacher(classifier, torch.device("cpu"))(pixels[unseen])
        torch.testing.assert_close(maps[unseen], expected, atol=1e-4, rtol=0)
    with (out / "suspects.csv").open(encoding="utf-8-sig") as file:
        first = next(csv.DictReader(file))
    assert (first["file"], first["map_class"]) == ("blue/red0.png", "red")
    sheet = read_image(out / "suspects.png").astype(int)
    assert (sheet[..., 0] - sheet[..., 2] > 150).mean() > 0.02


def test_missing_and_repeated_folds_are_refused(folds, tmp_path):
    shutil.copytree(folds / "teachers/1", tmp_path / "teachers/1")
    with pytest.raises(UserError, match=r"holds --fold 1 of 2\. Train each of the 2 once"):
        make(folds / "data", tmp_path / "out", teacher=str(tmp_path / "teachers"))
    shutil.copytree(folds / "teachers/1", tmp_path / "teachers/again")
    with pytest.raises(UserError, match="left out the same images as another teacher"):
        make(folds / "data", tmp_path / "out", teacher=str(tmp_path / "teachers"))
    with pytest.raises(UserError, match="holds no runs"):
        make(folds / "data", tmp_path / "out", teacher=str(folds / "data"))


def test_a_teacher_that_has_seen_the_images_is_named(folds, tmp_path, capsys):
    make(folds / "data", tmp_path, teacher=str(folds / "teachers/1/checkpoints/last.pt"))
    assert "has learnt their wrong labels" in capsys.readouterr().err


def test_flat_targets_name_the_size_option(quarters, trained, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(
        "relabel.labelling.map_report._BLUNT", 0.3
    )  # of four classes, the least is 0.25
    make(quarters / "train", tmp_path, teacher=str(trained), temperature=1e3)
    assert "nearly flat. Try a --size" in capsys.readouterr().err


def test_maps_of_the_released_default_size_are_continued(quarters, trained, tmp_path):
    for name, sizes, expected in (("old", [32, None], 32), ("new", [None], 16)):
        for size in sizes:
            out = make(quarters / "train", tmp_path / name, teacher=str(trained), size=size)
        assert json.loads((out / "label_maps.json").read_text())["settings"]["size"] == expected


@pytest.mark.slow
def test_planted_labels_lead_the_suspects_of_fashion_mnist(tmp_path):
    from experiments.downloads import DEBIAN_FOLDER

    if not DEBIAN_FOLDER.exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    run("experiments/relabel_wrong_labels.py", "--out", tmp_path, timeout=900)
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["a teacher for each fold"][0]["found"] >= 0.8
