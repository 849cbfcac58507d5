"""Cleaning a set of people."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from common.config import parse_flags
from common.errors import UserError
from face import clean
from face.cleaning import centres
from face.formats.insightface import write_recordio
from face.formats.people import open_people

from ..processes import run


def directions(labels, seed=0):
    random = torch.Generator().manual_seed(seed)
    means = torch.randn(60, 64, generator=random)
    return F.normalize(means[labels] + 0.6 * torch.randn(len(labels), 64, generator=random))


@settings(max_examples=10)
@given(st.integers(0, 99), st.integers(7, 400), st.integers(1, 5000))
def test_what_was_planted_comes_first_in_any_parts(monkeypatch, seed, size, at_once):
    monkeypatch.setattr("common.metrics._MOST_COSINES", at_once)
    true = np.arange(400) // 10
    labels, vectors = true.copy(), directions(true, seed)
    labels[10:400:20] = (true[10:400:20] + 7) % 40
    labels[2:7], vectors[399] = 40, 0  # person 0 has a second name, and one image is unreadable
    found = centres.Centres(lambda: vectors.split(size), labels, 41)
    twins = found.alike_people(0.7)
    assert (twins.first[0], twins.second[0], (twins.cosines >= 0.7).sum()) == (0, 40, 1)
    fits = found.fits(centres.group_people(twins, 0.7, 41))
    misfits = np.flatnonzero(fits.other > fits.own)
    assert misfits.tolist() == list(range(10, 400, 20)) and np.isnan(fits.own[399])
    assert (fits.other_person[misfits] == true[misfits]).all()
    tested = np.repeat([50, 12, 51], 4)
    shared = found.nearest_among(directions(tested, seed), np.arange(12) // 4)
    assert (shared.first[0], shared.second[0], (shared.cosines >= 0.7).sum()) == (12, 1, 1)


@pytest.fixture
def dirty(people, tmp_path):
    data = shutil.copytree(people, tmp_path / "data")
    (data / "p1/p1_0001.jpg").rename(data / "p2/wrong.jpg")
    (data / "=twin").mkdir()
    for name in ("p3_0001.jpg", "p3_0002.jpg"):
        (data / "p3" / name).rename(data / "=twin" / name)
    shutil.copytree(people / "p5", tmp_path / "test/somebody")
    return data


def cleaned(trained, data, out, *flags):
    flags = ["--checkpoint", trained, "--data", data, "--out", out, "--workers", 0, *flags]
    clean.clean(parse_flags(clean.Options, list(map(str, flags))))
    return {
        kind: list(csv.DictReader((out / f"suspect_{kind}.csv").read_text().splitlines()))
        for kind in ("images", "names", "overlap")
    }


def test_the_clean_list_lacks_all_three_kinds(trained, dirty, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(clean, "_PART", 20)
    flags = ["--test-data", tmp_path / "test", "--json", tmp_path / "counts.json"]
    rows = cleaned(trained, dirty, tmp_path / "out", *flags)
    image, name, shared = (each[0] for each in rows.values())
    assert image["file"].endswith("wrong.jpg") and image["nearest_other"] == "p1"
    assert (name["person"], name["other_name"]) == ("p3", "'=twin")
    assert (shared["person"], shared["test_person"]) == ("p5", "somebody")
    left = open_people(tmp_path / "out/clean.csv")
    assert set(open_people(dirty).names) - set(left.names) == {"=twin", "p5"}
    assert not any(file.endswith("wrong.jpg") for file in left.faces.files())
    assert json.loads((tmp_path / "counts.json").read_text())["kept"] == len(left.labels) >= 45

    (dirty / "p9/p9_0005.jpg").write_bytes(b"x")
    with pytest.raises(UserError, match=r"p9_0005\.jpg .*--skip-unreadable"):
        cleaned(trained, dirty, tmp_path / "out")
    caplog.clear()
    cleaned(trained, dirty, tmp_path / "out", "--skip-unreadable")
    assert caplog.text.count("Embedding images") == 1
    assert "p9_0005" not in (tmp_path / "out/clean.csv").read_text()
    with pytest.raises(UserError, match="p9_0005"):  # what was skipped is not passed off as done
        cleaned(trained, dirty, tmp_path / "out")


def test_recordio_gives_recordio_and_odd_names_get_numbers(trained, dirty, tmp_path):
    (dirty / "p0").rename(dirty / "007")
    cleaned(trained, dirty, tmp_path / "of_folders")
    folders = [sorted(folder.iterdir()) for folder in sorted(dirty.iterdir())]
    write_recordio(tmp_path / "packed", [[file.read_bytes() for file in one] for one in folders])
    cleaned(trained, tmp_path / "packed", tmp_path / "of_records")
    listed, packed = (open_people(tmp_path / p) for p in ("of_folders/clean.csv", "of_records"))
    assert listed.labels.tolist() == packed.labels.tolist() and len(listed.names) == 11
    assert all(np.array_equal(listed.faces[i], packed.faces[i]) for i in range(len(listed.labels)))


def test_it_replaces_no_file_of_the_users(trained, dirty, tmp_path):
    cleaned(trained, dirty, tmp_path / "out")
    for data, out, message in [
        (dirty, dirty / "out", "lies in --data"),
        (dirty, tmp_path / "test", "did not make"),
        (tmp_path / "out/clean.csv", tmp_path / "out", "lies in --out"),
    ]:
        with pytest.raises(UserError, match=message):
            cleaned(trained, data, out)


@pytest.mark.slow
def test_three_ranks_clean_as_one_does(trained, dirty, tmp_path):
    flags = ["--batch-size", 7, "--test-data", tmp_path / "test"]
    cleaned(trained, dirty, tmp_path / "one", *flags)
    flags += ["--checkpoint", trained, "--data", dirty, "--out", tmp_path / "three"]
    run("face/clean.py", *flags, ranks=3)
    assert (tmp_path / "three/clean.csv").read_text() == (tmp_path / "one/clean.csv").read_text()


@pytest.fixture(scope="module")
def plantings(real_data, tmp_path_factory):
    face_cleaning = pytest.importorskip("experiments.face_cleaning")
    out = tmp_path_factory.mktemp("planted")
    face_cleaning.main(face_cleaning.Options(data=real_data / "face/orl", out=out))
    return json.loads((out / "result.json").read_text())


@pytest.mark.slow
def test_real_swaps_come_first_with_a_model_of_other_people(plantings):
    assert all(row["swaps_first"] >= 0.85 * row["swaps"] for row in plantings)


@pytest.mark.slow
@pytest.mark.parametrize(
    "number", [0, 1, pytest.param(2, marks=pytest.mark.xfail(reason="two of three do")), 3, 4]
)
def test_real_split_people_come_first(plantings, number):
    assert plantings[number]["splits_first"] == 3
