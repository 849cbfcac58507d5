import contextlib
import pickle
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.errors import UnreadableSample, UserError
from face.formats.insightface import MAGIC, RecordFaces, write_recordio
from face.formats.people import open_people
from tests.mutations import capped, mutations
from tests.saved_as import every_way

IMAGES = [[b"a" * 5, b"b" * 8], [b"c" * 6], [MAGIC + b"d", b"e"]]
payloads = st.lists(st.sampled_from([MAGIC, b"x", b"four"]), min_size=1).map(b"".join)


@pytest.fixture
def packed(tmp_path):
    write_recordio(tmp_path, IMAGES)
    return tmp_path / "train.rec"


def contents(faces):
    return [faces.source(index) for index in range(len(faces))]


def test_mxnets_own_file_gives_twenty_images_of_five_people(real_data, tmp_path):
    people = open_people(real_data / "face/recordio")
    assert people.labels.tolist() == np.repeat(range(5), 4).tolist()
    assert {people.faces[index].shape for index in range(20)} == {(112, 112, 3)}
    assert MAGIC in people.faces.source(6)  # the split record
    # Up to the first array label, which we never write, our writer gives the same bytes.
    images = contents(people.faces)
    write_recordio(tmp_path, [images[:4], images[4:8], images[8:12]])
    ours, theirs = (each / "train.rec" for each in (tmp_path, real_data / "face/recordio"))
    assert ours.read_bytes()[:47960] == theirs.read_bytes()[:47960]


@given(st.lists(st.lists(payloads, max_size=3), min_size=1, max_size=4).filter(any))
def test_what_is_packed_comes_back(tmp_path, people):
    write_recordio(tmp_path, people)
    faces = pickle.loads(pickle.dumps(RecordFaces(tmp_path / "train.rec")))
    assert contents(faces) == [image for images in people for image in images]
    assert faces.stored_labels.tolist() == [n for n, images in enumerate(people) for _ in images]


def test_without_a_header_every_key_is_an_image_and_labels_may_have_gaps(tmp_path):
    records = [struct.pack("<IfQQ", 0, label, 0, 0) + b"jpeg" for label in (70, 3, 70)]
    (tmp_path / "train.rec").write_bytes(
        b"".join(MAGIC + struct.pack("<I", 28) + r for r in records)
    )
    (tmp_path / "train.idx").write_text("0\t0\n1\t36\n2\t72\n")
    people = open_people(tmp_path)
    assert (people.labels.tolist(), people.names) == ([1, 0, 1], ["3", "70"])


@pytest.mark.parametrize("has_ranges", [True, False])
def test_opening_reads_no_image_and_scans_the_labels_at_most_once(
    has_ranges, tmp_path, monkeypatch
):
    """As in Glint360K, where float32 rounds the keys past 2²⁴, one range is off by one."""
    bounds, image = [1 + 47 * n for n in range(41)], b"x" * 2000
    stated = [*bounds[:-2], bounds[-2] + 1, bounds[-1]]
    records = [((bounds[-1], bounds[-1] + 40), b"")]
    records += [((n // 47, 1), image) for n in range(47 * 40)]
    records += [(stated[n : n + 2], b"") for n in range(40 * has_ranges)]
    data, index = bytearray(), ""
    for key, (labels, content) in enumerate(records):
        payload = struct.pack("<IfQQ2f", 2, 0, 0, 0, *labels) + content
        index += f"{key}\t{len(data)}\n"
        data += MAGIC + struct.pack("<I", len(payload)) + payload
    (tmp_path / "train.rec").write_bytes(data)
    (tmp_path / "train.idx").write_text(index)

    reads, read = [], RecordFaces._bytes
    monkeypatch.setattr(RecordFaces, "_bytes", lambda *a: reads.append(read(*a)) or reads[-1])
    for most in (2 * 40 * 6 if has_ranges else 2 * 1900, 6):
        reads.clear()
        assert open_people(tmp_path).labels.tolist() == [n // 47 for n in range(47 * 40)]
        assert 0 < len(reads) <= most and not any(b"xx" in each for each in reads)


@every_way
def test_the_index_reads_the_same_however_it_was_saved(packed, save):
    index = packed.with_suffix(".idx")
    save(index, [line.split() for line in index.read_text().splitlines()], ["key", "offset"])
    assert RecordFaces(packed).stored_labels.tolist() == [0, 0, 1, 2, 2]


@pytest.mark.parametrize("suffix", [".rec", ".idx"])
def test_a_file_cut_anywhere_is_refused_at_the_start(packed, suffix):
    path = packed.with_suffix(suffix)
    whole = path.read_bytes().rstrip()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(UserError, match=r"train\.(rec|idx)"):
            open_people(packed.parent)


def test_a_missing_index_is_named(packed):
    packed.with_suffix(".idx").unlink()
    with pytest.raises(UserError, match=r"needs its index, .*train\.idx"):
        open_people(packed.parent)


@given(st.sampled_from(["train.rec", "train.idx"]), mutations)
@capped
def test_any_mutation_gives_records_or_our_error(tmp_path, name, mutate):
    write_recordio(tmp_path, IMAGES)
    (tmp_path / name).write_bytes(mutate((tmp_path / name).read_bytes()))
    try:
        people = open_people(tmp_path)
        assert len(contents(people.faces)) == len(people.labels)
    except UserError as error:
        assert str(tmp_path) in str(error)


def test_any_damaged_byte_costs_at_most_one_image_or_gets_our_error(packed):
    whole, expected = packed.read_bytes(), contents(RecordFaces(packed))
    for position in range(len(whole)):
        packed.write_bytes(
            whole[:position] + bytes([whole[position] ^ 0xFF]) + whole[position + 1 :]
        )
        with contextlib.suppress(UserError):
            faces, intact = RecordFaces(packed), 0
            for index in range(len(faces)):
                with contextlib.suppress(UnreadableSample):
                    intact += faces.source(index) in expected
            assert intact >= len(expected) - 1, position
