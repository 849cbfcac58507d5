"""The experiments start from their publishers' downloads, and docs/results.md names each."""

import re
import shutil

import numpy as np
import pytest
from PIL import Image

from common.errors import UserError
from experiments import downloads, plot
from experiments.scripts import print_table

from .processes import ROOT, run_command


def test_the_launcher_lists_the_experiments_that_the_docs_name():
    listed = run_command([ROOT / "launch.sh", "experiment"])
    names = set(re.findall(r"(?m)^(\w+)\n.*\n    Time: .*\n    Data: ", listed))
    scripts = {p.stem for p in ROOT.glob("experiments/*.py") if "class Options" in p.read_text()}
    docs = "".join((ROOT / p).read_text() for p in ("docs/results.md", "htr/trained/README.md"))
    assert names == scripts == set(re.findall(r"launch.sh experiment ([a-z_]+)", docs))


def test_orl_s_zip_gives_disjoint_people_and_balanced_folds(tmp_path):
    for person, number in np.ndindex(40, 10):
        (path := tmp_path / f"all/orl/s{person + 1}/{number + 1}.pgm").parent.mkdir(
            0o777, True, True
        )
        Image.new("L", (92, 112), person).save(path)
    archive = shutil.make_archive(tmp_path / "att_faces", "zip", tmp_path / "all")
    out = downloads.orl(tmp_path / archive, tmp_path / "out")
    assert sorted(p.name for p in (out / "train").iterdir())[-1] == "s30"
    assert np.array_equal(Image.open(out / "test/s31/s31_0010.jpg"), np.full((112, 112), 30))
    rows = (out / "test/pairs.txt").read_text().splitlines()[1:]
    assert [len(row.split()) for row in rows] == ([3] * 45 + [4] * 45) * 10
    assert len(set(rows)) == 900

    path.unlink()
    with pytest.raises(UserError, match=r"lacks s40/10\.pgm"):
        downloads.orl(tmp_path / "all", tmp_path / "out")


def test_cfp_loses_the_people_of_lfw_s_pairs_and_holds_the_last_out(tmp_path):
    names = ["Ann Lee", "George W. Bush", "Cher", "Bo Ray", "Cy Young"]
    names += ["Jevin Kostner", "Ziyi Zhang", "Beyonce", "Catherine Zeta", "Rooh Moo-hyan"]
    for number in range(1, len(names) + 1):
        (folder := tmp_path / f"cfp/Data/Images/{number:03d}/frontal").mkdir(parents=True)
        (folder / "01.jpg").write_bytes(b"x")
    (tmp_path / "cfp/Data/list_name.txt").write_text("\n".join(names))
    in_lfw = (
        "George_Bush Kevin_Costner Zhang_Ziyi Beyonce_Knowles Catherine_Zeta-Jones Roh_Moo-hyun"
    )
    same = "".join(f"{name}\t1\t2\n" for name in in_lfw.split())
    (pairs := tmp_path / "pairs.txt").write_text(f"1\t1\n{same}Cher\t1\tAnn_Ray\t1\n")
    out = downloads.cfp(tmp_path / "cfp", pairs, tmp_path / "out", held_out=1)
    for split, people in (("train", ["001", "004"]), ("val", ["005"])):
        assert re.findall(r"(?m),(\d+)$", (out / f"{split}.csv").read_text("utf-8-sig")) == people


def test_sdfvd_s_split_is_that_of_our_crops_and_leaves_the_others_alone(
    real_data, tmp_path, monkeypatch
):
    for number in range(1, 54):
        for name in (f"videos_real/v{number}.mp4", f"videos_fake/vs{number}.mp4"):
            (tmp_path / "SDFVD" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "SDFVD" / name).write_text(name)
    monkeypatch.setattr(downloads, "run", lambda *_: None)
    videos = downloads.sdfvd(tmp_path / "SDFVD", tmp_path / "out") / "videos"
    crops = real_data / "deepfake/sdfvd"
    assert {p.relative_to(videos).with_suffix("") for p in videos.rglob("*.mp4")} == {
        p.parent.relative_to(crops) for p in crops.rglob("*.jpg")
    }
    assert (videos / "test/fake/remaker/v2_s.mp4").read_text() == "videos_fake/vs2.mp4"


def test_a_printed_table_has_the_spread_and_is_one_that_the_plot_reads(tmp_path, capsys):
    print_table("model", {"a": [{"x": 0.1}, {"x": 0.3}], "b": [{"x": 0.5, "n": 7}]}, tmp_path / "t")
    printed = capsys.readouterr().out
    assert "| a | 0.200 ± 0.141 |  |\n| b | 0.500 | 7 |" in printed
    assert plot.figure_in(printed, "a", "x") == 0.2


def test_the_readme_s_plot_finds_its_figures_in_the_results(tmp_path):
    plot.draw(tmp_path / "results.png")
    assert Image.open(tmp_path / "results.png").size == Image.open(plot.PICTURE).size
