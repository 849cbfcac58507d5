"""Labels and splits are told, or refused."""

import re

import pytest

from common.doubts import going_on
from common.errors import UserError
from deepfake.formats.selection import Selection
from deepfake.formats.sources import hold_out, refuse_shared_sources

from .test_data import folders, methods_of


def files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    return root


def beside(root):
    for name, number in (("a", 1), ("b", 0)):
        (files(root, f"{name}.jpg") / f"{name}.cls").write_text(str(number))
    return root


def listed(root):
    (folders(root, "a", "b") / "list.txt").write_text("a 1\nb 0\n")
    return root / "list.txt"


def as_dfdc_but_for_its_header(root):
    (folders(root, "frames/a", "frames/b") / "labels.csv").write_text("a.mp4,1\nb.mp4,0\n")
    return root


@pytest.mark.parametrize("write", [beside, listed, as_dfdc_but_for_its_header])
def test_numbers_are_refused_until_the_real_one_is_named(write, tmp_path):
    data = write(tmp_path)
    with pytest.raises(UserError, match=r"are numbers.* --real-label 0 or --real-label 1"):
        methods_of(data, real_label=None)
    for number, real in ((1, "a"), (0, "b")):
        found = methods_of(data, real_label=number)
        by_stem = {name.removesuffix(".jpg")[-1]: method for name, method in found.items()}
        assert by_stem == {"a": "fake", "b": "fake", real: "real"}


@pytest.mark.parametrize("prefix", ["", "train/"])
@pytest.mark.parametrize("fakes", ["fake", "FaceSwap"])
def test_a_folder_that_is_not_known_to_be_fake_is_refused(prefix, fakes, tmp_path):
    tops = ("real", fakes, "real_phone", "unsorted", "not_fake")
    folders(tmp_path, *(f"{prefix}{top}/a" for top in tops))
    with pytest.raises(UserError, match=r", not_fake/, real_phone/, unsorted/ would count as fake"):
        methods_of(tmp_path)
    assert set(methods_of(tmp_path, methods=("unsorted",)).values()) == {"real", "unsorted"}


@pytest.mark.parametrize(
    ("real", "fake"),
    [
        ("real/{p}/{n}.jpg", "fake/{p}_swap/{n}.jpg"),
        ("real/{p}.jpg", "fake/{p}_swap{n}.jpg"),
        ("real/{p}_frame{n}.jpg", "fake/{p}_swap_frame{n}.jpg"),
        ("real/{p}_{n}.PNG", "fake/{p}_{n}_swap.jpg"),
        ("real/{p}.jpg", "fake/{p}.jpg"),
    ],
)
@pytest.mark.parametrize("as_list", [False, True])
def test_nobody_is_on_both_sides_of_a_split(real, fake, as_list, tmp_path):
    people = [{"p": f"p{p:02d}", "n": n} for p in range(20) for n in range(1 + p % 3)]
    data = files(tmp_path, *(form.format(**one) for form in (real, fake) for one in people))
    if as_list:
        rows = [f"{name} {method}\n" for name, method in methods_of(data).items()]
        (data := tmp_path / "all.txt").write_text("".join(rows))
    sides = hold_out(Selection().open_crops(data), 0.25)
    seen, held = ({re.search(r"p\d\d", e.name)[0] for e in side.entries} for side in sides)
    assert (len(seen), len(held), seen & held) == (15, 5, set())


def test_numbered_photos_are_not_taken_for_one_video(tmp_path):
    files(tmp_path, *(f"{kind}/img_{n}.jpg" for kind in ("real", "fake") for n in range(8)))
    assert len(hold_out(Selection().open_crops(tmp_path), 0.25)[1].entries) == 4


def test_fakes_that_match_no_original_are_not_split_unasked(tmp_path):
    videos = Selection().open_crops(
        folders(tmp_path, *(f"real/v{n}" for n in range(9)), "fake/vs1", "fake/vs2")
    )
    with pytest.raises(UserError, match=r"2 fake.* match no real video: fake/vs1.* --val-data"):
        hold_out(videos, 0.1)
    with going_on(True):
        assert [entry.method for entry in hold_out(videos, 0.1)[1].entries] == ["fake", "real"]


def test_a_fake_apart_from_its_original_is_refused_but_a_namesakes_is_not(tmp_path):
    def opened(name, *videos):
        return Selection().open_crops(folders(tmp_path / name, *videos))

    first = opened("first", "real/ann", "fake/ann_bob")
    refuse_shared_sources(first, opened("namesake", "real/ann", "fake/ann_cy"))
    parted = opened("parted", "real/cy", "fake/ann_cy")
    for sides in ((first, parted), (parted, first)):
        with pytest.raises(UserError, match="originals of fake/ann_cy"):
            refuse_shared_sources(*sides)
