"""Version 1 of the small files that lie beside data and runs. Never write them again."""

import json
import shutil

import numpy as np
import pytest

from common.errors import UserError
from common.formats.archive_index import Index
from common.formats.cached import load_arrays, save_arrays
from common.formats.folders import read_bytes
from common.runtime.run_folder import RunFolder
from face import clean
from htr.formats.corrections import Corrections
from htr.formats.samples import Origin, find_origins
from relabel.dataset import open_images

from .test_archives import convert
from .test_formats import STORED
from .test_predictors import predictor

IMAGES = sorted((STORED / "relabel/data").glob("*/*.png"))
NEWER = r"version 2.*Update vision-recipes"


@pytest.fixture
def packed(tmp_path):
    """A Parquet table, converted with --pack and read once."""
    return shutil.copytree(STORED / "relabel/tables", tmp_path / "tables") / "packed"


def convert_again(packed):
    pytest.importorskip("pyarrow")
    convert("relabel", packed.with_name("images.parquet"), packed, "--pack")


def test_a_stored_pack_holds_its_images(packed):
    files = open_images(packed)
    assert (files.classes, files.labels.tolist()) == (["cross", "disc"], [0, 0, 1, 1])
    assert [read_bytes(files.path(n)) for n in range(4)] == [i.read_bytes() for i in IMAGES]


def test_stored_records_spare_the_work(packed, caplog):
    before = (packed / "pack-00000.tar").stat()
    convert_again(packed)
    assert "1 unchanged" in caplog.text
    assert (packed / "pack-00000.tar").stat().st_ino == before.st_ino


@pytest.mark.parametrize("name", ["pack-00000.tar", ".sources-table.jsonl", "converted.json"])
def test_newer_records_ask_for_an_update(packed, name):
    content = (packed / name).read_bytes()
    for space in (b"", b" "):
        content = content.replace(b'_version":%b1' % space, b'_version":%b2' % space)
    (packed / name).write_bytes(content)
    with pytest.raises(UserError, match=NEWER):
        convert_again(packed)


@pytest.mark.parametrize(("version", "is_rebuilt"), [(1, False), (2, True)])
def test_a_stored_index_is_read_and_a_newer_one_is_rebuilt(packed, caplog, version, is_rebuilt):
    stored = load_arrays(packed / ".archives.index", format_version=1)
    key = Index(str(packed), ["pack-00000.tar"]).key  # a copy's times differ
    save_arrays([packed / ".archives.index"], stored | {"key": key, "format_version": version})
    caplog.clear()
    span = Index(str(packed), ["pack-00000.tar"]).file("disc/images-r0000003.png")
    assert span.read("") == IMAGES[3].read_bytes()
    assert ("Indexing" in caplog.text) == is_rebuilt


def test_a_stored_gallery_finds_its_people(tmp_path):
    photo = STORED / "face/data/person001/person001_0002.jpg"
    nearest = predictor("face", gallery=STORED / "face/gallery.npz")(photo)["matches"][0]
    assert (nearest["file"], nearest["person"]) == ("person001/person001_0002.jpg", "person001")
    assert nearest["cosine"] == pytest.approx(1, abs=1e-4)

    stored = load_arrays(STORED / "face/gallery.npz")
    np.savez(tmp_path / "newer.npz", **stored | {"format_version": 2})
    with pytest.raises(UserError, match=NEWER):
        predictor("face", gallery=tmp_path / "newer.npz")(photo)


def test_a_stored_correction_finds_its_line(tmp_path):
    line = [["p-07", "0123456789abcdef", "teh colour"]]
    assert Corrections(STORED / "htr", ["p"]).take("p", line)["p-07"][1] == "the colour"

    stored = json.loads((STORED / "htr/corrections.json").read_text())
    (tmp_path / "corrections.json").write_text(json.dumps(stored | {"format_version": 2}))
    with pytest.raises(UserError, match=NEWER):
        Corrections(tmp_path, ["p"]).take("p", line)


def test_stored_origins_tell_each_lines_page_and_folder(tmp_path):
    images = [STORED / "htr" / name for name in ("scan 1-02.png", "scan 1~2-00.png")]
    expected = [Origin("ann/scan 1", "ann"), Origin("bo/scan 1", "bo")]
    assert find_origins(images, STORED / "htr") == expected

    stored = json.loads((STORED / "htr/origins.json").read_text())
    (tmp_path / "origins.json").write_text(json.dumps(stored | {"format_version": 2}))
    with pytest.raises(UserError, match=NEWER):
        find_origins([tmp_path / "scan 1-02.png"], tmp_path)


@pytest.mark.parametrize(("version", "is_rebuilt"), [(1, False), (2, True)])
def test_stored_embeddings_are_read_and_newer_ones_rebuilt(version, is_rebuilt, tmp_path, caplog):
    def suspects():
        caplog.clear()
        files = {"checkpoint": STORED / "face/last.pt", "data": STORED / "face/data"}
        clean.clean(clean.Options(**files, out=tmp_path, workers=0))
        return [row.split(",")[0] for row in (tmp_path / "suspect_images.csv").read_text().split()]

    expected, part = suspects(), tmp_path / ".embeddings/00000.npz"
    stored, fresh = load_arrays(STORED / "face/.embeddings" / part.name), load_arrays(part)
    np.testing.assert_allclose(stored["directions"], fresh["directions"], atol=2e-3)
    assert stored["format_version"] == 1
    np.savez(part, **stored | {"key": fresh["key"], "format_version": version})  # times differ
    assert suspects() == expected
    assert ("Embedding images" in caplog.text) == is_rebuilt


def test_stored_hangs_are_counted_on(tmp_path):
    shutil.copy(STORED / "hangs.json", tmp_path)
    assert [RunFolder(tmp_path).count_hang(step) for step in (30, 40)] == [3, 1]
