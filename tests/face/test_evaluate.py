import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score, roc_curve

from common.errors import UserError
from common.formats.images import read_image, write_image
from face import evaluate, predict
from face.formats.faces import TEMPLATE
from face.weights import load_model
from tests.processes import run, summary
from tests.saved_as import WAYS

from .conftest import train_here


def scores(trained, tmp_path, *data, **options):
    out = tmp_path / "scores.json"
    evaluate.evaluate(
        evaluate.Options(checkpoint=trained, data=data, json=out, device="cpu", **options)
    )
    return json.loads(out.read_text())


def predictions(trained, tmp_path, *paths, **options):
    out = tmp_path / "predictions.json"
    options.setdefault("precision", "fp32")
    predict.predict(
        predict.Options(checkpoint=trained, paths=paths, json=out, device="cpu", **options)
    )
    return json.loads(out.read_text())


@torch.no_grad()
def plain_embeddings(trained, files):
    images = torch.from_numpy(np.stack([read_image(file) for file in files])).permute(0, 3, 1, 2)
    model, images = load_model(trained), images / 127.5 - 1
    return (model(images) + model(images.flip(3))).numpy()


def cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def test_evaluation_repeats_the_runs_own_validation(trained, people, tmp_path):
    result = scores(trained, tmp_path, people)
    assert result.pop("trained_on")
    assert {"step": 50, **result} == pytest.approx(summary(trained.parents[1])["last"])
    assert result["accuracy"] > 0.8


def test_a_bin_file_and_a_pair_list_score_as_the_plain_formula(trained, people, tmp_path):
    rows = [(f"p{n}", 1, f"p{(n + step) % 10}", 2) for n in range(10) for step in (0, 1)]
    files = [people / f"{p}/{p}_{i:04d}.jpg" for row in rows for p, i in (row[:2], row[2:])]
    same = [row[0] == row[2] for row in rows]
    (tmp_path / "packed.bin").write_bytes(pickle.dumps(([f.read_bytes() for f in files], same)))
    WAYS["clean"](tmp_path / "listed.txt", rows, [])
    sets = tmp_path / "packed.bin", tmp_path / "listed.txt"
    result = scores(trained, tmp_path, *sets, image_root=people, plots=tmp_path / "plots")

    vectors = plain_embeddings(trained, files)
    cosines = torch.from_numpy(vectors[0::2]), torch.from_numpy(vectors[1::2])
    loss = torch.nn.functional.cosine_embedding_loss(*cosines, 2 * torch.tensor(same) - 1)
    for name in ("packed", "listed"):
        assert result[f"{name}/count"] == 20
        assert result[f"{name}/loss"] == pytest.approx(float(loss), abs=1e-5)
        assert result[f"{name}/auc"] == pytest.approx(
            roc_auc_score(same, torch.cosine_similarity(*cosines))
        )
        assert read_image(tmp_path / f"plots/{name}_worst_pairs.png").std() > 10
    assert read_image(tmp_path / "plots/roc.png").std() > 10


def test_three_ranks_give_one_ranks_figures(trained, people, tmp_path):
    flags = ["--checkpoint", trained, "--data", people, "--batch-size", 4]
    run("face/evaluate.py", *flags, "--json", tmp_path / "three.json", ranks=3)
    three = json.loads((tmp_path / "three.json").read_text())
    assert three == pytest.approx(scores(trained, tmp_path, people), abs=1e-5)


def test_an_unreadable_image_is_an_error_unless_skipped(trained, people, tmp_path):
    folder = shutil.copytree(people, tmp_path / "people")
    (folder / "pairs.txt").write_text("p1 1 2\np1 3 p2 1\np2 1 2\np3 1 p2 2\n")
    (folder / "p1/p1_0003.jpg").write_bytes((people / "p1/p1_0003.jpg").read_bytes()[:900])
    with pytest.raises(UserError, match=r"p1_0003\.jpg cannot be read.*--skip-unreadable"):
        scores(trained, tmp_path, folder)
    result = scores(trained, tmp_path, folder, skip_unreadable=True)
    assert (result["count"], result["skipped"]) == (3, 1)


@pytest.mark.parametrize("way", ["clean", "spreadsheet"])
def test_ijb_pools_templates_as_the_plain_formula(trained, people, tmp_path, way):
    files = sorted(people.glob("p[0-3]/*.jpg"))
    rng, root = np.random.default_rng(0), tmp_path / "IJBC"
    weights = rng.uniform(0.2, 1, 20).round(3)
    # Each person has a template of one photo, and one of a photo and three frames of a video.
    templates = [10 * (n // 5) + (n % 5 > 0) for n in range(20)]
    media = [min(n % 5, 2) for n in range(20)]
    landmarks = []
    for n, file in enumerate(files):
        write_image(
            root / f"loose_crop/{n}.png", np.pad(read_image(file), ((n, 9), (7, 3), (0, 0)))
        )
        landmarks.append([f"{n}.png", *(TEMPLATE + np.array([7, n])).ravel(), weights[n]])
    ids = sorted(set(templates))
    pairs = [(a, b, int(a // 10 == b // 10)) for a in ids for b in ids if a < b]
    (root / "meta").mkdir()
    for name, rows in {
        "name_5pts_score": landmarks[::-1],
        "face_tid_mid": [(f"{n}.png", templates[n], media[n]) for n in range(20)],
        "template_pair_label": pairs,
    }.items():
        WAYS[way](root / f"meta/ijbc_{name}.txt", rows, ["some", "column", "names"])
    result = scores(trained, tmp_path, root, plots=tmp_path)

    weighted = plain_embeddings(trained, files) * weights[:, None]
    pooled = {}
    for start in range(0, 20, 5):
        pooled[2 * start] = weighted[start]
        pooled[2 * start + 1] = weighted[start + 1] + weighted[start + 2 : start + 5].mean(0)
    cosines = np.array([cosine(pooled[a], pooled[b]) for a, b, _ in pairs])
    same = np.array([label for _, _, label in pairs], bool)
    assert result["count"] == 28
    assert result["loss"] == pytest.approx(
        np.where(same, 1 - cosines, cosines.clip(0)).mean(), abs=1e-4
    )
    false, true, _ = roc_curve(same, cosines)
    assert result["tar_at_far_1e-1"] == pytest.approx(true[false <= 0.1].max())
    assert "tar_at_far_1e-2" not in result  # so few pairs cannot measure it

    with pytest.raises(UserError, match="--best-metric tar_at_far"):
        train_here("--data", people, "--val-data", root, "--out", tmp_path / "run")
    (root / "meta/ijbc_template_pair_label.txt").write_text("0 99 0\n")
    with pytest.raises(UserError, match="template 99"):
        scores(trained, tmp_path, root)


def test_predict_embeds_compares_and_searches(trained, people, tmp_path):
    files = sorted((people / "p1").iterdir())
    embedded = predictions(trained, tmp_path, people / "p1")
    assert [result["file"] for result in embedded] == list(map(str, files))
    vectors = plain_embeddings(trained, files)
    expected = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    np.testing.assert_allclose([result["embedding"] for result in embedded], expected, atol=1e-5)

    (compared,) = predictions(trained, tmp_path, *files[:2], compare=True)
    assert compared["cosine"] == pytest.approx(cosine(*vectors[:2]), abs=1e-5)
    assert compared["threshold"] == summary(trained.parents[1])["last"]["threshold"]
    for threshold, same in [(compared["distance"] + 0.01, True), (compared["distance"], False)]:
        (result,) = predictions(trained, tmp_path, *files[:2], compare=True, threshold=threshold)
        assert result["same"] == same

    (found,) = predictions(trained, tmp_path, files[0], gallery=people, top=2)
    assert found["matches"][0]["file"] == str(files[0])
    assert [match["person"] for match in found["matches"]] == ["p1", "p1"]
