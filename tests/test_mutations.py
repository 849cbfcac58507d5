"""The lists of every task, damaged at random. The other parsers' tests lie with their tasks."""

import pytest
from hypothesis import given

from common.errors import UserError
from common.formats.images import IMAGE_SUFFIXES
from common.formats.lists import read_labelled_list
from common.formats.text import read_integer_table
from face.formats.pairs import pairs_from_text
from htr.formats.samples import find_images
from relabel.formats.label_files import read_flat_folder

from . import mutations as caps
from .mutations import capped, mutations


def read_list(path):
    return read_labelled_list(path, IMAGE_SUFFIXES).labels


LISTS = [
    ("a/a_0001.png 0\nb/b_0001.png 1\n", read_list),
    ('label,size,path\n"x, y",3,a/a_0001.png\nz,4,b/b_0001.png\n', read_list),
    ("1 2 0\n3 4 1\n", lambda path: read_integer_table(path, ("one", "other", "same"))),
    ("1 1\na 1 2\na 1 b 1\n", lambda path: pairs_from_text(path, path.parent).same),
    ("image\na/a_0001.png\nb/b_0001.png\n", find_images),
    ("a_0001.png 0\na_0002.png 1\n", lambda path: read_flat_folder(path.parent / "a", path)),
    ("7\n8\n", lambda path: read_flat_folder(path.parent / "a", path)),
]


@pytest.mark.parametrize(("text", "read"), LISTS, ids=range(len(LISTS)))
@given(mutate=mutations)
@capped
def test_any_mutation_of_a_list_gives_rows_or_our_error(tmp_path, text, read, mutate):
    for name in ("a/a_0001.png", "a/a_0002.png", "b/b_0001.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (path := tmp_path / "list.txt").write_bytes(mutate(text.encode()))
    try:
        assert len(read(path))
    except UserError as error:
        assert str(tmp_path) in str(error)


def test_the_caps_stop_a_greedy_or_endless_parser(monkeypatch):
    with pytest.raises(MemoryError):
        capped(lambda: bytearray(2 * 10**9))()
    monkeypatch.setattr(caps, "CPU_SECONDS", 0.05)
    with pytest.raises(caps.OverTime):
        capped(lambda: [None for _ in iter(int, 1) if False])()
