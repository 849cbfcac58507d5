"""CLIP as a teacher, images without labels, and classes that go by their descriptions."""

import csv
import json
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from common.errors import UserError
from relabel import evaluate
from relabel.dataset import open_images
from relabel.formats.classes import ModelClasses, imagenet_names
from relabel.formats.label_maps import open_label_maps
from relabel.formats.prompts import prompts_for, read_descriptions
from relabel.label_pooling import pool_labels
from relabel.labelling.crop_teacher import CropTeacher
from relabel.labelling.patch_teacher import PatchTeacher
from relabel.predict import load_predictor
from relabel.teacher import square
from relabel.weights import load_trained
from tests.archives import write_table
from tests.processes import checkpoint, history
from tests.saved_as import WAYS, every_way

from .conftest import COLORS, train_here
from .test_prepare import make


def test_it_gives_open_clips_own_probabilities(small_clip, tmp_path):
    import open_clip

    model, _, transform = open_clip.create_model_and_transforms(small_clip)
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype="u1"))
    texts = open_clip.get_tokenizer(small_clip)(["a small cat", "a photo of a hot dog."])
    with torch.no_grad():
        expected = model.eval().get_logits(transform(image)[None], texts)[0].softmax(1)[0]
    (tmp_path / "classes.txt").write_text("hot_dog\ncat, a small cat\n")
    row = load_predictor(f"clip/{small_clip}", "cpu", classes=tmp_path / "classes.txt")(image)
    found = dict(zip(row["classes"], row["probabilities"], strict=True))
    assert [found["cat"], found["hot_dog"]] == pytest.approx(expected.tolist(), abs=1e-4)


def test_one_pass_keeps_clips_own_answer_and_adds_where(small_clip):
    clip = load_trained(f"clip/{small_clip}", None, prompts_for(["a", "b", "c"]))
    teacher, images = (
        PatchTeacher(clip, torch.device("cpu"), precision="fp32"),
        torch.randn(3, 3, 16, 16),
    )
    with torch.no_grad():
        located, whole = teacher.located_logits(images), clip.model(images)
        torch.testing.assert_close(located.mean((1, 2)), whole / 2, atol=1e-4, rtol=1e-4)
        finer = teacher.located_logits(torch.randn(1, 3, 40, 40))
    assert finer.shape == (1, 5, 5, 3) and finer.std((1, 2)).min() > 0.01


def test_a_map_depends_on_no_other_image_and_a_folder_keeps_its_method(
    small_clip, quarters, tmp_path
):
    data, options = (
        quarters / "train",
        {"teacher": f"clip/{small_clip}", "size": 32, "precision": "fp32"},
    )
    lopsided = shutil.copytree(data, tmp_path / "lopsided")
    for file in lopsided.glob("[!r]*/v1.[1-9].png"):
        file.unlink()
    whole, part = (
        open_label_maps(make(d, tmp_path / f"of_{d.name}", **options)) for d in (data, lopsided)
    )
    assert "patches" in whole.manifest["settings"] and len(list(lopsided.glob("*/*"))) == 11
    for name in ("red/v1.3.png", "blue/v1.0.png"):
        torch.testing.assert_close(part.lookup(name), whole.lookup(name), atol=1e-2, rtol=0)
    del options["size"]
    crops = make(data, tmp_path / "crops", crops=(2,), **options)
    assert open_label_maps(make(data, crops, **options)).manifest["settings"]["crops"] == [2]


def test_other_words_are_another_teacher(small_clip, quarters, tmp_path, caplog):
    data, options = quarters / "train", {"teacher": f"clip/{small_clip}", "crops": (2,)}
    make(data, make(data, tmp_path / "out", **options), **options)
    assert "already complete" in caplog.text and "has learnt their wrong" not in caplog.text
    (tmp_path / "words.txt").write_text("".join(f"{name}: {name} paint\n" for name in COLORS))
    with pytest.raises(UserError, match="other settings"):
        make(data, tmp_path / "out", classes=tmp_path / "words.txt", **options)
    scores = tmp_path / "scores.json"
    evaluate.evaluate(evaluate.Options(checkpoint=options["teacher"], data=(data,), json=scores))
    assert json.loads(scores.read_text())["count"] == 32


def test_clip_says_what_it_lacks(monkeypatch, tmp_path):
    with pytest.raises(UserError, match="--classes"):
        load_predictor("clip")
    with pytest.raises(UserError, match=r"Cannot get .*open_clip's format"):
        load_trained(f"clip/local-dir:{tmp_path}", None, prompts_for(["a", "b"]))
    monkeypatch.setitem(sys.modules, "open_clip", None)
    with pytest.raises(UserError, match="pip install open_clip_torch"):
        load_trained("clip", None, prompts_for(["a", "b"]))


def test_a_student_learns_from_images_without_labels(quarters, trained, tmp_path):
    (flat := tmp_path / "flat").mkdir()
    for path in quarters.glob("train/*/*"):
        shutil.copy(path, flat / f"{len(list(flat.iterdir()))}.png")
    Image.new("RGB", (20, 20), "red").save(flat / "red.png")
    with pytest.raises(UserError, match="--classes"):
        make(flat, tmp_path / "maps", teacher=str(trained))
    (tmp_path / "classes.txt").write_text("\n".join(reversed(COLORS)))
    (flat / "empty.png").touch()
    options = {"classes": tmp_path / "classes.txt", "skip_unreadable": True, "crops": (3,)}
    maps = make(flat, tmp_path / "maps", teacher=str(trained), **options)
    assert not open_label_maps(maps).lookup("empty.png").any()
    (flat / "empty.png").unlink()
    rows = csv.DictReader((maps / "model_labels.csv").read_text().splitlines())
    labels = {row["image"]: row["label"] for row in rows}
    assert labels["red.png"] == "red" and "empty.png" not in labels

    for name, color in COLORS.items():
        (tmp_path / "val" / name).mkdir(parents=True)
        Image.new("RGB", (20, 20), color).save(tmp_path / "val" / name / "0.png")
    flags = ["--data", flat, "--label-maps", maps, "--image-size", 16, "--out", tmp_path / "run"]
    for wrong in (["--val-fraction", 0.2], ["--own-label", 0.5], ["--fold", 1]):
        with pytest.raises(UserError, match=f"has no labels, which {wrong[0]} needs"):
            train_here(*flags, *wrong)
    every = ["--validate-every", 50, "--checkpoint-every", 50]
    train_here(*flags, "--val-data", tmp_path / "val", "--steps", 50, *every)
    assert checkpoint(tmp_path / "run")["classes"] == list(COLORS)
    assert history(tmp_path / "run", "val")[-1]["top1"] == 1


ROWS = [["hot dog", "a sausage in a bun"], ["Cat", "a small cat"], ["cat", "a kitten"]]


@every_way
def test_descriptions_read_the_same_however_they_were_saved(save, tmp_path):
    path = save(tmp_path / "classes.txt", ROWS, ["class", "description"])
    expected = {"cat": ["a small cat", "a kitten"], "hot dog": ["a sausage in a bun"]}
    assert read_descriptions(path, ["cat", "hot dog"]) == expected


@pytest.mark.parametrize("way", [way for way in WAYS if way != "title and comment"])
def test_a_list_of_classes_reads_the_same_however_it_was_saved(way, tmp_path):
    path = WAYS[way](tmp_path / "classes.txt", [["hot dog"], ["cat"]], ["class"])
    assert read_descriptions(path, None) == {"cat": [], "hot dog": []}


@pytest.mark.parametrize(
    ("text", "classes", "result"),
    [
        ("text,class\nfast,car\nslow,van", None, {"car": ["fast"], "van": ["slow"]}),
        ("n01443537 a fish, red\nb", None, {"b": [], "n01443537": ["a fish, red"]}),
        ("a, b: one\na\ttwo, three", ["a", "a, b"], {"a": ["two, three"], "a, b": ["one"]}),
        ("My list\nid,class,prompt,ok\n1,a,one,y\n2,b,,n", None, {"a": ["one"], "b": []}),
        ('a,"one\ntwo"\nb,three', None, "line 1: a quote is left open"),
        ("cat\ndgo\n", ["cat", "dog"], "no row for the class dog"),
        ("0,cat\n1,dog\n", None, "line 1: .* starts with a number"),
        ("0 cat\n1 dog\n", None, "line 1: .* starts with a number"),
        ("cat, dog, bird\n", None, "two or more classes"),
        ("a, pet\nb, Pet\n", None, "the same words for a, b"),
    ],
)
def test_other_files_of_classes(text, classes, result, tmp_path):
    (path := tmp_path / "classes.txt").write_text(text)
    if isinstance(result, dict):
        assert read_descriptions(path, classes) == result
    else:
        with pytest.raises(UserError, match=result):
            prompts_for(classes, path)


def test_names_become_words():
    prompts = prompts_for([*imagenet_names(), "001.Black_footed_Albatross", "4 x 4"])
    assert prompts["n01443537"] == ["a photo of a goldfish."]
    assert prompts["001.Black_footed_Albatross"] == ["a photo of a Black footed Albatross."]
    assert prompts["4 x 4"] == ["a photo of a 4 x 4."]
    assert "bird" in prompts["n02012849"][0] and "lifts" in prompts["n03126707"][0]


@pytest.mark.parametrize("machine", ["crane", "crane2"])
def test_imagenet_from_the_hub_matches_synsets_both_ways(machine, tmp_path):
    names, synsets = list(imagenet_names().values()), ModelClasses(list(imagenet_names()), 1000)
    names[517], labels = machine, [1, 134, 264, 474, 517, 638, 639]
    write_table(tmp_path / "hub/train-0.parquet", [b"x"] * len(labels), "label", labels, names)
    folders = open_images(make(tmp_path / "hub", tmp_path / "in1k")).classes
    found = synsets.match(folders, tmp_path, "")
    assert sorted(found) == labels
    assert [folder.split()[0] for folder in folders] == [names[n].split()[0] for n in found]
    back = ModelClasses(folders, len(folders)).match(
        [synsets.names[n] for n in found], tmp_path, ""
    )
    assert back == list(range(len(folders)))
    with pytest.raises(UserError, match="lacks: crane"):
        synsets.match(["crane"], tmp_path, "")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [CropTeacher, PatchTeacher])
def test_clip_labels_the_photos_of_real_collages(kind, real_data):
    collage = pytest.importorskip("experiments.collages").collage
    photos, hits = open_images(real_data / "relabel/imagenet_sample/val"), []
    try:
        classifier = load_trained("clip", None, prompts_for(photos.classes))
    except UserError as error:
        pytest.skip(f"needs the model hub: {error}")
    teacher, rng = kind(classifier, torch.device("cpu")), np.random.default_rng(1)
    for image, boxes, labels in (collage(photos, rng) for _ in range(4)):
        maps = teacher(torch.from_numpy(square(image, teacher.size))[None])[[0] * len(boxes)]
        hits += (pool_labels(maps, torch.tensor(boxes), 15).argmax(1).numpy() == labels).tolist()
    assert np.mean(hits) >= 0.75
