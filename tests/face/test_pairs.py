import contextlib
import os
import pickle
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common.errors import UserError
from face.formats.insightface import read_bin
from face.formats.pairs import open_evaluation_sets, pairs_from_people, pairs_from_text
from face.formats.people import People, open_people
from face.metrics import cross_validate
from tests.mutations import capped
from tests.reference import numbers
from tests.saved_as import every_way


def test_folds_match_the_authors():
    reference = numbers("face")
    embeddings = reference["verification/embeddings"]
    distances = np.square(embeddings[0::2] - embeddings[1::2]).sum(1)
    accuracies, thresholds = cross_validate(distances, reference["verification/same"])
    np.testing.assert_allclose(accuracies, reference["verification/accuracy"])
    np.testing.assert_allclose(thresholds, reference["verification/threshold"])


@every_way
@pytest.mark.parametrize("counts", [[], [[3]], [[1, 1]]])
def test_pairs_read_the_same_however_they_were_saved(people, tmp_path, save, counts):
    rows = [*counts, ["Ann Lee", 1, 2], ["p1", 3, "Ann Lee", 1], ["P2", "0004", 5]]
    path = save(tmp_path / "pairs.txt", rows, ["name", "first", "other", "second"])
    (pairs,) = open_evaluation_sets([path], image_root=people).values()
    assert [[pairs.faces.source(index).stem for index in pair] for pair in pairs.pairs] == [
        ["Ann Lee_0001", "Ann Lee_0002"],
        ["p1_0003", "Ann Lee_0001"],
        ["p2_0004", "p2_0005"],
    ]
    assert pairs.same.tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("10 300\n", "lists no pairs"),
        ("p1 1 2\np1 1\n", "line 2: cannot read"),
        ("p1 1 2\np1 1 p2 x\n", "line 2: cannot read"),
        ("p1 1 2\n\np1 1 11\n", "line 3: no image p1/p1_0011.jpg"),
    ],
)
def test_a_faulty_pair_is_named_with_its_line(people, tmp_path, text, message):
    (tmp_path / "pairs.txt").write_text(text)
    with pytest.raises(UserError, match=rf"pairs\.txt.*{message}"):
        pairs_from_text(tmp_path / "pairs.txt", people)


def test_fewer_pairs_than_announced_are_refused(people, tmp_path):
    (tmp_path / "pairs.txt").write_text("10 300\np1 1 2\n")
    with pytest.raises(UserError, match="announces 6,000 pairs but lists 1"):
        pairs_from_text(tmp_path / "pairs.txt", people)


@settings(max_examples=15)
@given(st.lists(st.integers(0, 4), min_size=6, max_size=30).filter(lambda x: len(set(x)) > 1))
def test_drawn_pairs_are_distinct_balanced_and_truly_labelled(stored):
    names, labels = np.unique(stored, return_inverse=True)
    drawn = pairs_from_people(People(None, labels, list(names)), "")
    pairs = drawn.faces.indices[drawn.pairs]
    assert ((labels[pairs[:, 0]] == labels[pairs[:, 1]]) == drawn.same).all()
    assert drawn.same.mean() == 0.5
    assert len({frozenset(pair) for pair in pairs if pair[0] != pair[1]}) == len(pairs)


def test_a_split_keeps_people_apart(people):
    parts = open_people(people).split(0.3)
    assert [len(part.names) for part in parts] == [8, 3]
    assert not set(parts[0].names) & set(parts[1].names)
    for part in parts:
        folders = [part.faces.source(index).parent.name for index in range(len(part.faces))]
        assert folders == [part.names[label] for label in part.labels]


IMAGES = [b"\xff\xd8one", b"\xfftwo", b"three", b"four"]
ARRAYS = [np.frombuffer(image, np.uint8).reshape(-1, 1).copy() for image in IMAGES]
PYTHON_2 = b"\x80\x02](%be](\x88\x89e\x86." % b"".join(
    b"T" + struct.pack("<I", len(image)) + image for image in IMAGES
)
PICKLES = [
    PYTHON_2,
    *(
        pickle.dumps((images, same), protocol)
        for protocol in (2, 4, 5)
        for images, same in [
            (IMAGES, [True, False]),
            (ARRAYS, np.array([True, False])),
            (ARRAYS, [np.True_, np.False_]),
            (IMAGES, np.array([1, 0])),
        ]
    ),
]


@pytest.mark.parametrize("content", PICKLES, ids=range(len(PICKLES)))
def test_every_kind_of_bin_file_reads_alike(tmp_path, content):
    (tmp_path / "a.bin").write_bytes(content)
    images, same = read_bin(tmp_path / "a.bin")
    assert (images, same.tolist()) == (IMAGES, [True, False])


def test_insightfaces_own_bin_file_gives_ten_pairs(real_data):
    (pairs,) = open_evaluation_sets([real_data / "face/small_lfw.bin"]).values()
    assert pairs.same.tolist() == [True] * 10
    assert {pairs.faces[index].shape for index in range(20)} == {(112, 112, 3)}


def test_a_bin_file_runs_no_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for content, name in [(MakesFolder(), "mkdir"), (np.array([b"x"], object), "dtype")]:
        (tmp_path / "a.bin").write_bytes(pickle.dumps(([content] * 2, [True])))
        with pytest.raises(UserError, match=rf"a\.bin names the Python object .*{name}"):
            read_bin(tmp_path / "a.bin")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("content", [b"", PYTHON_2[:-9], pickle.dumps((IMAGES, [True]))])
def test_a_truncated_or_uneven_bin_file_is_named(tmp_path, content):
    (tmp_path / "a.bin").write_bytes(content)
    with pytest.raises(UserError, match=r"a\.bin"):
        read_bin(tmp_path / "a.bin")


@given(st.sampled_from(PICKLES), st.integers(0, 400), st.integers(0, 255))
@capped
def test_a_damaged_bin_file_gives_pairs_or_our_error(tmp_path, content, position, value):
    damaged = bytearray(content)
    damaged[position % len(content)] = value
    (tmp_path / "a.bin").write_bytes(damaged)
    with contextlib.suppress(UserError):
        images, same = read_bin(tmp_path / "a.bin")
        assert len(images) == 2 * len(same)


@pytest.mark.parametrize(
    "content",
    [
        b"\x80\x02Nr\0\0\0\x02.",
        b"\x80\x04\x8e\0\0\0\x20\0\0\0\0",
        b"\x80\x05\x96\0\0\0\x20\0\0\0\0",
    ],
)
def test_a_tiny_bin_that_announces_a_large_object_needs_no_memory(content, tmp_path):
    (tmp_path / "a.bin").write_bytes(content)
    tracemalloc.start()
    with pytest.raises(UserError, match="truncated, damaged"):
        read_bin(tmp_path / "a.bin")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1e6


@pytest.mark.parametrize(
    ("content", "same"),
    [
        ("name1,name2,imagenum1,imagenum2\np1,p1,1,2\np1,p2,1,2\n", [True, False]),
        ("imagenum2,name,imagenum1\n2,p1,1\n2,p2,1\n", [True, True]),
        ("name,imagenum1,imagenum2,\np1,1,2,\np1,1,p2,2\n", [True, False]),
    ],
)
def test_a_header_may_reorder_a_pair_lists_columns(content, same, people, tmp_path):
    (tmp_path / "pairs.csv").write_text(content)
    found = pairs_from_text(tmp_path / "pairs.csv", people)
    assert found.same.tolist() == same
    assert [found.faces.name(i)[-8:] for i in found.pairs[1]] == ["0001.jpg", "0002.jpg"]
