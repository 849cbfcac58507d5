"""All pairs, open sets, lists of pairs, and the saved gallery."""

import json
import pickle
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.neighbors import NearestNeighbors

from common.config import parse_flags
from common.errors import UserError
from common.formats.images import read_image, write_image
from common.formats.videos import Video
from common.inference import Inference
from face import evaluate, predict
from face.formats.pairs import open_evaluation_sets
from face.formats.people import People, open_people
from face.inference import identification
from face.metrics import Embedder, Embeddings, fold_order, unit_length
from face.weights import load_trained

from ..archives import files_in, write_archive
from ..processes import assert_same_bits, checkpoint, history, run
from .conftest import train_here

CPU = Inference(torch.device("cpu"), workers=0)


class AsTheyAre:
    """Embeds a set whose faces are their own embeddings."""

    inference = CPU

    def __call__(self, vectors):
        return Embeddings(vectors, vectors.any(1))


def crowd(rng, labels, names=None):
    centres = np.random.default_rng(1).standard_normal((100, 6))
    vectors = (centres[labels] + 0.7 * rng.standard_normal((len(labels), 6))).astype(np.float32)
    return People(vectors, labels, names or [str(label) for label in range(100)])


def assert_scikit_learns(metrics, vectors, labels):
    directions = unit_length(vectors).astype(np.float64)
    first, second = np.triu_indices(len(labels), 1)
    cosines, same = (directions @ directions.T)[first, second], labels[first] == labels[second]
    assert metrics["count"] == len(same)
    assert metrics["auc"] == pytest.approx(roc_auc_score(same, cosines), abs=1e-6)
    false, true, _ = roc_curve(same, cosines, drop_intermediate=False)
    rates = [digits for digits in range(1, 9) if 10**digits <= (~same).sum()]
    assert sum(name.startswith("tar_") for name in metrics) == len(rates)
    for digits in rates:
        expected = true[false <= float(f"1e-{digits}")].max()
        assert metrics[f"tar_at_far_1e-{digits}"] == pytest.approx(expected)
        accepted = 2 - 2 * cosines < metrics[f"threshold_at_far_1e-{digits}"] + 1e-6
        assert accepted[same].mean() == pytest.approx(expected)
    nearest = NearestNeighbors(n_neighbors=5, metric="cosine").fit(directions).kneighbors()[1]
    hits = (labels[nearest] == labels[:, None])[np.bincount(labels)[labels] > 1]
    assert (metrics["rank1"], metrics["rank5"]) == (hits[:, 0].mean(), hits.any(1).mean())


@settings(max_examples=4)
@given(st.integers(30, 200), st.integers(1, 3000))
def test_all_pairs_are_scikit_learns_in_any_blocks(count, block):
    rng = np.random.default_rng(count)
    people = crowd(rng, rng.integers(20, size=count))
    people.faces[3] = 0  # unreadable
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(identification, "_BLOCK", block)
        metrics, worst, _ = identification.score_all_pairs(people, AsTheyAre(), "set")
    assert_scikit_learns(metrics, np.delete(people.faces, 3, 0), np.delete(people.labels, 3))
    assert metrics["skipped_images"] == 1
    first, second = unit_length(people.faces)[worst.pairs.T]
    np.testing.assert_allclose((first * second).sum(1), worst.cosines, atol=1e-6)
    assert (np.equal(*people.labels[worst.pairs.T]) == worst.same).all()


def test_a_collapsed_model_gets_no_credit():
    people = People(np.ones((20, 4), np.float32), np.arange(20) // 2, [])
    metrics = identification.score_all_pairs(people, AsTheyAre(), "set")[0]
    assert [metrics[name] for name in ("auc", "rank5", "tar_at_far_1e-1")] == [0.5, 0, 0]


def scores(trained, tmp_path, *flags):
    flags = ["--checkpoint", trained, "--json", tmp_path / "out.json", "--workers", 0, *flags]
    evaluate.evaluate(parse_flags(evaluate.Options, list(map(str, flags))))
    return json.loads((tmp_path / "out.json").read_text())


def test_all_pairs_of_orl_are_scikit_learns(trained, real_data, tmp_path):
    people = open_people(folder := real_data / "face/orl/test")
    vectors, _ = Embedder.of(load_trained(trained), CPU)(people.faces)
    metrics = scores(trained, tmp_path, "--data", folder, "--all-pairs")
    assert_scikit_learns(metrics, vectors, people.labels)


def test_an_open_set_is_the_plain_formula(monkeypatch):
    monkeypatch.setattr(identification, "_BLOCK", 500)
    rng = np.random.default_rng(0)
    gallery, probes = crowd(rng, np.arange(60) % 20), crowd(rng, rng.integers(40, size=300))
    metrics = identification.OpenSet(gallery, AsTheyAre()).score(probes, "probes")
    best = (unit_length(probes.faces) @ unit_length(gallery.faces).T).reshape(300, 3, 20).max(1)
    is_known, order = probes.labels < 20, np.argsort(-best, 1)
    hits = (order == probes.labels[:, None])[is_known]
    assert (metrics["rank1"], metrics["rank5"]) == (hits[:, 0].mean(), hits[:, :5].any(1).mean())
    assert (metrics["count"], metrics["strangers"]) == (300, (~is_known).sum())
    top = best.max(1)
    for digits in (1, 2):
        allowed = [t for t in top if (top[~is_known] >= t).mean() <= 10.0**-digits]
        expected = max((hits[:, 0] & (top[is_known] >= t)).mean() for t in allowed)
        assert metrics[f"tpir_at_fpir_1e-{digits}"] == expected
    assert "tpir_at_fpir_1e-3" not in metrics


def test_each_distractor_is_one_more_entry_in_the_gallery():
    rng = np.random.default_rng(0)
    gallery, probes = crowd(rng, np.arange(20)), crowd(rng, rng.integers(20, size=200))
    others = list(crowd(rng, rng.integers(20, 100, size=300)).faces)

    class Rows(AsTheyAre):
        def __call__(self, vectors):
            return super().__call__(np.array(vectors))

    metrics = identification.OpenSet(gallery, Rows(), others).score(probes, "probes")
    index = NearestNeighbors(metric="cosine").fit(np.concatenate([gallery.faces, others]))
    hits = index.kneighbors(probes.faces, 5)[1] == probes.labels[:, None]
    assert (metrics["rank1"], metrics["rank5"]) == (hits[:, 0].mean(), hits.any(1).mean())
    assert metrics["distractors"] == 300


def split_people(people, tmp_path):
    for file in people.glob("*/*.jpg"):
        is_enrolled = file.stem.endswith("1") and file.parent.name not in ("p8", "p9")
        target = tmp_path / ("known" if is_enrolled else "probes") / file.parent.name / "2023"
        target.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)
    return tmp_path / "known", tmp_path / "probes"


def test_the_script_identifies_probes_and_refuses_those_in_the_gallery(trained, people, tmp_path):
    known, probes = split_people(people, tmp_path)
    metrics = scores(trained, tmp_path, "--data", probes, "--gallery", known)
    assert (metrics["count"], metrics["strangers"]) == (46, 10) and metrics["rank1"] > 0.8
    assert [name for name in metrics if "tpir" in name] == ["tpir_at_fpir_1e-1"]
    with pytest.raises(UserError, match="would find itself"):
        scores(trained, tmp_path, "--data", known, "--gallery", known)
    flags = ["--data", probes, "--gallery", known, "--distractors"]
    more = scores(trained, tmp_path, *flags, people / "p0")
    assert more["distractors"] == 5 and more["rank1"] < metrics["rank1"]
    with pytest.raises(UserError, match="in --distractors too"):
        scores(trained, tmp_path, *flags, probes / "p9")


@pytest.mark.slow
def test_three_ranks_give_one_ranks_identification(trained, people, tmp_path):
    known, probes = split_people(people, tmp_path)
    for flags in (["--data", people, "--all-pairs"], ["--data", probes, "--gallery", known]):
        run(
            "face/evaluate.py",
            "--checkpoint",
            trained,
            "--json",
            tmp_path / "3.json",
            *flags,
            ranks=3,
        )
        theirs = json.loads((tmp_path / "3.json").read_text())
        assert theirs == pytest.approx(scores(trained, tmp_path, *flags), abs=1e-5)


@pytest.mark.slow
def test_todays_recipe_resumes_on_three_ranks_and_evaluation_repeats_it(people, tmp_path):
    flags = [
        "face/train.py",
        "--data",
        people,
        "--val-data",
        people,
        "--batch-size",
        6,
        "--steps",
        12,
    ]
    flags += ["--head", "adaface", "--optimizer", "adamw", "--sample-rate", 0.5, "--ema", 0.9]
    flags += ["--clip-norm", 5, "--lr", 0.002]
    many = tmp_path / "many"  # so that each rank has more classes than a step uses
    for copy in range(4):
        for person in people.iterdir():
            shutil.copytree(person, many / f"{person.name}-{copy}")
    flags += ["--data", many, "--validate-every", 6, "--anyway", "--out"]  # it validates on copies
    assert "A step uses 23 of 44" in run(*flags, tmp_path / "straight", ranks=3)
    run(*flags, tmp_path / "resumed", "--max-steps", 7, ranks=3)
    run(*flags, tmp_path / "resumed", ranks=3)
    stored = [checkpoint(tmp_path / name) for name in ("straight", "resumed")]
    assert_same_bits(*stored, "model", "average", "head", "optimizer")
    figures = scores(tmp_path / "resumed/checkpoints/last.pt", tmp_path, "--data", people)
    validation = history(tmp_path / "resumed", "val")[-1]
    assert figures.pop("trained_on")
    assert figures == pytest.approx({name: validation[name] for name in figures}, abs=1e-5)


def test_evaluation_repeats_the_validation_of_an_average(people, tmp_path):
    train_here(
        "--data",
        people,
        "--val-data",
        people,
        "--anyway",
        "--steps",
        2,
        "--ema",
        0.9,
        "--out",
        tmp_path,
    )
    figures = scores(tmp_path / "checkpoints/last.pt", tmp_path, "--data", people)
    assert figures.pop("trained_on")
    validation = history(tmp_path, "val")[-1]
    assert figures == pytest.approx({name: validation[name] for name in figures}, abs=1e-6)
    assert [name for name in figures if "tar" in name] == ["tar_at_far_1e-2", "tar_at_far_1e-1"]
    with pytest.raises(UserError, match="needs 1,000 pairs of different people"):
        flags = ["--val-data", people, "--anyway", "--best-metric", "tar_at_far_1e-3"]
        train_here("--data", people, *flags, "--out", tmp_path / "other")


# Lists of pairs

PAIRS = [("Ann Lee_1.jpg", "Ann Lee_2.jpg", 1), ("Ann Lee_1.jpg", "Bo_1.jpg", 0)] * 2
FORMS = {
    "CPLFW": lambda a, b, same: f"{a} {same}\n{b} {same}",
    "CALFW": lambda a, b, same: f"{a} {7 * same}\n{b} {7 * same}",
    "flag last": "{} {} {}".format,
    "flag first": "{2} {0} {1}".format,
    "csv": '"{}","{}",{}.0'.format,
    "tabs and words": lambda a, b, same: f"{a}\t{b}\t{bool(same)}",
    "semicolons": "{};{};{};".format,
}


def opened(path, content):
    for name in ("Ann Lee_1.jpg", "Ann Lee_2.jpg", "Bo_1.jpg", "a/1.jpg", "a/2.jpg", "b/1.jpg"):
        write_image(path.parent / name, np.zeros((112, 112, 3), np.uint8))
    path.write_bytes(content.encode())
    (one,) = open_evaluation_sets([path]).values()
    names = [[one.faces.name(at).removeprefix(f"{path.parent}/") for at in p] for p in one.pairs]
    return [(*both, same) for both, same in zip(names, one.same, strict=True)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("top", ["", "\ufeff# made by hand\r\n\r\n", "first,second,same\n"])
def test_each_form_of_a_list_gives_the_same_pairs(form, top, tmp_path):
    content = top + "\r\n".join(FORMS[form](*pair) for pair in PAIRS)
    assert opened(tmp_path / "list.txt", content) == PAIRS


def test_pairs_without_flags_go_by_their_folders(tmp_path):
    expected = [("a/1.jpg", "a/2.jpg", True), ("a/1.jpg", "b/1.jpg", False)]
    assert opened(tmp_path / "list.txt", "a\\1.jpg a\\2.jpg\na/1.jpg b/1.jpg") == expected
    with pytest.raises(UserError, match="line 1: cannot read"):
        opened(tmp_path / "list.txt", "Bo_1.jpg Ann Lee_1.jpg")


def test_a_list_of_people_and_one_of_pairs_are_never_taken_for_each_other(tmp_path):
    opened(tmp_path / "list.txt", "a/1.jpg 0\na/2.jpg 0\nb/1.jpg 1\nb/1.jpg 1")
    assert open_people(tmp_path / "list.txt").names == ["0", "1"]
    opened(tmp_path / "list.txt", "a/1.jpg 1\na/2.jpg 1\na/1.jpg 0\nb/1.jpg 0")
    with pytest.raises(UserError, match="lists pairs, and not people"):
        open_people(tmp_path / "list.txt")
    unclear = "a/1.jpg 0\na/2.jpg 0\na/3.jpg 1\na/4.jpg 1"
    with pytest.raises(UserError, match="Put `people` or `pairs` into its name"):
        opened(tmp_path / "list.txt", unclear)
    assert [same for *_, same in opened(tmp_path / "pairs_2.txt", unclear)] == [False, True]
    with pytest.raises(UserError, match="does not have two `image flag` lines"):
        opened(tmp_path / "pairs_2.txt", unclear[:-10])


@pytest.mark.parametrize("one_kind_first", [False, True])
def test_cplfws_list_gives_the_figures_of_its_bin(one_kind_first, trained, people, tmp_path):
    files = sorted(people.glob("*/*.jpg"))
    pairs = [(files[n], files[n + (6 if n % 2 else 1 if n % 5 < 4 else -1)]) for n in range(40)]
    same = [n % 2 == 0 for n in range(40)]
    images = [file.read_bytes() for pair in pairs for file in pair]
    (tmp_path / "pairs.bin").write_bytes(pickle.dumps((images, same)))
    order = [*range(0, 40, 2), *range(1, 40, 2)] if one_kind_first else range(40)
    rows = [f"{file.relative_to(people)} {same[n]:d}\n" for n in order for file in pairs[n]]
    (listed := tmp_path / "pairs_CPLFW.txt").write_text("".join(rows))
    figures = scores(trained, tmp_path, "--data", listed, "--image-root", people)
    assert figures == pytest.approx(
        scores(trained, tmp_path, "--data", tmp_path / "pairs.bin"), abs=1e-6
    )
    assert figures["count"] == 40


def test_lfws_own_folds_stay_as_they_are():
    assert (fold_order(np.tile(np.repeat([True, False], 300), 10)) == np.arange(6000)).all()


# Search


def found(trained, tmp_path, *flags):
    flags = ["--checkpoint", trained, "--json", tmp_path / "rows.json", *flags]
    predict.predict(parse_flags(predict.Options, list(map(str, flags))))
    return json.loads((tmp_path / "rows.json").read_text())


@pytest.fixture
def embedded(monkeypatch):
    seen, of_crops = SimpleNamespace(count=0), Embedder.of_crops

    def counted(self, crops):
        seen.count += len(crops)
        return of_crops(self, crops)

    monkeypatch.setattr(Embedder, "of_crops", counted)
    return seen


def test_a_gallery_is_embedded_once_and_follows_its_photos(trained, people, tmp_path, embedded):
    known, _ = split_people(people, tmp_path)

    def search(gallery=known, model=trained):
        embedded.count = 0
        (row,) = found(
            model, tmp_path, "--gallery", gallery, "--top", 99, people / "p0/p0_0001.jpg"
        )
        return row["person"], len(row["matches"]), embedded.count - 1

    assert [search(), search()] == [("p0", 9, 9), ("p0", 9, 0)]
    shutil.copy(people / "p0/p0_0001.jpg", known / "p1/2023/p1_0001.jpg")
    shutil.rmtree(known / "p0")
    assert [search(), search()] == [("p1", 8, 1), ("p1", 8, 0)]
    (known / "p1/2023/p1_0001.jpg").rename(known / "Zoë Ng.jpg")
    assert search() == ("Zoë Ng", 8, 1)
    archive = write_archive(tmp_path / "known.zip", files_in(known))
    assert [search(archive), search(archive)] == [("Zoë Ng", 8, 8), ("Zoë Ng", 8, 0)]

    saved = shutil.copy(known / ".gallery.npz", tmp_path / "staff.npz")
    assert search(saved) == ("Zoë Ng", 8, 0)
    other = torch.load(trained)
    other["model"]["stem.conv.weight"] *= 1.01
    torch.save(other, tmp_path / "other.pt")
    with pytest.raises(UserError, match="embedded by another model"):
        search(saved, tmp_path / "other.pt")
    assert search(model=tmp_path / "other.pt") == ("Zoë Ng", 8, 8)
    np.savez(saved, **dict(np.load(saved)) | {"format_version": 2})
    with pytest.raises(UserError, match="Update vision-recipes"):
        search(saved)


def test_a_bad_photo_costs_the_gallery_no_finished_work(trained, people, tmp_path, embedded):
    known, _ = split_people(people, tmp_path)
    (known / "p7/bad.jpg").write_bytes(b"x")
    flags = ["--gallery", known, "--batch-size", 1, people / "p0/p0_0001.jpg"]
    with pytest.raises(UserError, match=r"bad\.jpg .*--skip-unreadable"):
        found(trained, tmp_path, *flags)
    assert found(trained, tmp_path, "--skip-unreadable", *flags)[0]["person"] == "p0"
    assert embedded.count == 2 + 9


def test_compare_never_replaces_its_reference(trained, people, tmp_path):
    (bad := tmp_path / "bad.jpg").write_bytes(b"x")
    with pytest.raises(UserError, match=r"bad\.jpg .* reference"):
        found(trained, tmp_path, "--compare", "--skip-unreadable", bad, people / "p0")


def test_each_person_in_a_real_picture_is_named(real_data, tmp_path, caplog):
    pytest.importorskip("onnxruntime")
    trained = real_data / "face/sface_int8.onnx"
    detector = ["--detector", real_data / "face/face_detection_yunet_2023mar.onnx"]
    videos = sorted((real_data / "video/grid_faces").iterdir())
    frames = [Video(video).read([5, 20, 60]) for video in videos]
    for video, some in zip(videos, frames, strict=True):
        for number in (0, 1):
            write_image(tmp_path / f"known/{video.stem}/2023/{number}.jpg", some[number])
    write_image(group := tmp_path / "group.jpg", np.hstack([some[2] for some in frames]))
    flags = [*detector, "--gallery", tmp_path / "known", group]
    assert len(found(trained, tmp_path, *flags)) == 1
    assert "several faces" in caplog.text and "--all-faces" in caplog.text
    rows = found(trained, tmp_path, "--all-faces", "--plots", tmp_path / "plots", *flags)
    rows.sort(key=lambda row: row["box"][0])
    assert [row["person"] for row in rows] == [video.stem for video in videos]
    assert [int(row["box"][0] // frames[0].shape[2]) for row in rows] == [0, 1, 2, 3]
    for row in rows:
        corner, points = np.array(row["box"][:2]), np.array(row["landmarks"])
        assert points.shape == (5, 2) and (corner < points).all() and 0.7 <= row["score"] <= 1
        assert (points < corner + row["box"][2:]).all() and row["length"] > 0 and row["embedding"]
    write_image(wall := tmp_path / "wall.jpg", np.full((200, 300, 3), 128, np.uint8))
    assert found(trained, tmp_path, "--all-faces", *flags[:-1], wall) == []
    predictor = predict.load_predictor(
        trained, all_faces=True, detector=detector[1], colors="rgb", input_range=(0, 255)
    )
    assert [len(row["faces"]) for row in predictor([wall, group])] == [0, 4]
    picture = read_image(tmp_path / "plots/group_faces.png")
    assert (picture == (255, 255, 0)).all(2).any()
