import os
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.errors import UserError
from common.formats import text
from common.formats.folders import find_entry
from common.formats.images import IMAGE_SUFFIXES
from common.formats.lists import read_labelled_list, scan_class_folders
from common.formats.names import PackedStrings
from common.formats.text import read_integer_table
from tests.saved_as import every_way

PATHS = ["Ann Lee/a 1.jpg", "Lee, Bo/2;x.JPG", "José/v1.jpg.png", "#1/4.jpeg"]


@pytest.fixture
def folder(tmp_path):
    for path in PATHS:
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).touch()
    return tmp_path


def read(folder, content):
    (folder / "list.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_labelled_list(folder / "list.txt", IMAGE_SUFFIXES)


@every_way
def test_a_list_reads_the_same_however_it_was_saved(folder, save):
    rows = list(zip(PATHS, [10, 9, 500, 9], strict=True))
    files = read_labelled_list(save(folder / "list.txt", rows, ["path", "label"]), IMAGE_SUFFIXES)
    assert [files.path(index) for index in range(len(files))] == [folder / path for path in PATHS]
    assert files.labels.tolist() == [1, 0, 2, 0]
    assert files.classes == ["9", "10", "500"]


def test_windows_paths_and_spreadsheet_numbers_are_understood(folder):
    files = read(folder, "Ann Lee\\a 1.jpg,7.0\n# x.jpg 1\nJosé\\v1.jpg.png,07\n")
    assert list(files.paths) == [PATHS[0], PATHS[2]]
    assert files.classes == ["7"]


@pytest.mark.parametrize(
    "content",
    [
        f"Label;File name\n9;{PATHS[0]}\n1.2e+01;{PATHS[2]}\n",
        f",path,label,note\n0,{PATHS[0]},9,checked\n1,{PATHS[2]},12,\n",
    ],
)
def test_a_header_may_name_the_columns_in_any_order(folder, content):
    files = read(folder, content)
    assert (list(files.paths), files.classes) == ([PATHS[0], PATHS[2]], ["9", "12"])


def test_labels_may_be_names(folder):
    files = read(folder, f"file,who\n{PATHS[0]},Person 2\n{PATHS[2]}\tPerson 1\n")
    assert (files.classes, files.labels.tolist()) == (["Person 1", "Person 2"], [1, 0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("path label\n", "lists no files"),
        ("#1/4.jpeg\n", "line 1"),
        ("#1/4.jgp 1\n#1/4.jpeg 1\n", "line 1"),
        ("#1/4.jpeg 1\n\n#1/4.jpeg 3 0.9\n", "line 3"),
        ("#1/4.jpeg 1\n#1/4.jp", "line 2"),
        ("#1/4.jpeg 1\n#1/4.jpeg 1O\n", "line 2 is not"),
        ("1,#1/4.jpeg\n", "line 1"),
        ("elsewhere/4.jpeg 1\n", "--image-root"),
        ("José/v1.jpg.png 1".encode("cp1252"), "Save it as UTF-8"),
        ("#1/4.jpeg 1".encode("utf-16"), "Save it as UTF-8"),
        ("#1/4.jpeg 1".encode("utf-16-le"), "Save it as UTF-8"),
    ],
)
def test_a_faulty_list_is_named_with_its_line(folder, content, message):
    with pytest.raises(UserError, match=rf"list\.txt.*{message}"):
        read(folder, content)


def test_a_lists_paths_may_start_elsewhere(folder, tmp_path_factory):
    listed = tmp_path_factory.mktemp("lists") / "list.txt"
    listed.write_text("#1/4.jpeg 0")
    assert read_labelled_list(listed, IMAGE_SUFFIXES, folder).path(0) == folder / PATHS[3]


def test_class_folders_ignore_litter(folder):
    for litter in ["__MACOSX/a.jpg", ".ipynb_checkpoints/a.jpg", "José/._a.jpg", "notes/a.txt"]:
        (folder / litter).parent.mkdir(exist_ok=True)
        (folder / litter).touch()
    (folder / "José" / "loop").symlink_to(folder / "José")
    files = scan_class_folders(folder, IMAGE_SUFFIXES)
    assert list(files.paths) == sorted(PATHS)
    assert files.classes == ["#1", "Ann Lee", "José", "Lee, Bo"]
    with pytest.raises(UserError, match="notes has no subfolders"):
        scan_class_folders(folder / "notes", IMAGE_SUFFIXES)


@every_way
def test_a_table_of_integers_reads_the_same_however_it_was_saved(tmp_path, save):
    rows = [[1, 0], [2, 5_000_000_000]]
    table = read_integer_table(save(tmp_path / "a", rows, ["key", "offset"]), ("key", "offset"))
    np.testing.assert_array_equal(table, rows)


def test_a_faulty_row_of_integers_is_named(tmp_path):
    (tmp_path / "a").write_text("1 2\n3\n")
    with pytest.raises(UserError, match="line 2"):
        read_integer_table(tmp_path / "a", ("key", "offset"))


@given(st.lists(st.text(st.characters(exclude_characters="\0", codec="utf-8"))), st.integers(1, 70))
def test_packed_strings_behave_like_a_list(strings, repeats):
    packed = PackedStrings(strings * repeats)
    assert list(packed) == [packed[index] for index in range(len(packed))] == strings * repeats


@pytest.mark.parametrize("label", ["n/a", "N/A", "#N/A", "NaN", "NULL", "?", "-", "#VALUE!", "-1"])
def test_a_missing_label_is_refused_with_its_line(folder, label):
    first = "0" if label == "-1" else "ann"
    with pytest.raises(UserError, match=r"list\.txt, line 3: .* stands for a missing label"):
        read(folder, f"path,label\n{PATHS[0]},{first}\n{PATHS[2]},{label}\n")
    with pytest.raises(UserError, match=r"list\.txt, line 3: .* has no label"):
        read(folder, f"label,path\n{first},{PATHS[0]}\n,{PATHS[2]}\n")


def test_a_link_to_the_root_or_to_a_class_gives_no_second_label(tmp_path):
    for name in ("cat/0.jpg", "cat/2.jpg", "dog/1.jpg", "dog/3.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    for link, target in (
        ("cat/up", ".."),
        ("cat/higher", "../.."),
        ("here", "."),
    ):
        (tmp_path / link).symlink_to(target)
    files = scan_class_folders(tmp_path, IMAGE_SUFFIXES)
    assert (files.classes, files.labels.tolist()) == (["cat", "dog"], [0, 0, 1, 1])
    for link, target in (("kitten", "cat"), ("cat/friends", "../dog")):
        (tmp_path / link).symlink_to(target)
        with pytest.raises(UserError, match=f"{link} is a link .* two labels"):
            scan_class_folders(tmp_path, IMAGE_SUFFIXES)
        (tmp_path / link).unlink()


def test_a_header_may_reorder_a_table_of_integers(tmp_path):
    (tmp_path / "a").write_text("Offset;Key\n0;1\n50;2\n")
    assert read_integer_table(tmp_path / "a", ("key", "offset")).tolist() == [[1, 0], [2, 50]]


def test_a_large_folder_is_listed_once_for_any_number_of_missing_names(tmp_path):
    for number in range(200):
        (tmp_path / f"{number}.PNG").touch()
    with mock.patch("os.scandir", wraps=os.scandir) as listings:
        assert not any(find_entry(tmp_path, f"{number}.txt") for number in range(200))
        assert find_entry(tmp_path, "7.png") == tmp_path / "7.PNG"
    assert listings.call_count == 1
    (tmp_path / "NEW.txt").touch()
    assert find_entry(tmp_path, "new.txt") == tmp_path / "NEW.txt"


def test_json_past_its_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big.json").open("wb") as file:
        file.truncate(text.MAX_JSON_BYTES + 1)
    with pytest.raises(UserError, match=r"big\.json has more than 100,000,000 bytes"):
        text.read_json(tmp_path / "big.json")


@pytest.mark.parametrize("other", ["JOSÉ", "Jose\u0301", "José."])
def test_labels_that_are_nearly_alike_are_named(folder, other):
    with pytest.raises(UserError, match=r"line 2: .* would be two classes"):
        read(folder, f"{PATHS[0]},José\n{PATHS[2]},{other}\n")
    assert read(folder, f"{PATHS[0]},a\n{PATHS[2]},A\n").classes == ["A", "a"]


def test_the_header_decides_the_separator(folder):
    files = read(folder, f"label,note,path\n1E+00,a; b,{PATHS[0]}\n2,c\td,{PATHS[2]}\n")
    assert (list(files.paths), files.classes) == ([PATHS[0], PATHS[2]], ["1", "2"])


@pytest.mark.parametrize(
    "first",
    ["My image list", "# image, as a path", "Pages, image", "my image 1.jpg", "a.jpg,image"],
)
def test_a_title_or_a_row_is_not_taken_for_a_header(first, tmp_path):
    (tmp_path / "list.txt").write_text(f"{first}\nmy own 2.jpg\n")
    rows = text.read_columns(tmp_path / "list.txt", ("image",))
    assert list(rows) == [(1, first), (2, "my own 2.jpg")]
