from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.errors import UserError
from tests.mutations import capped
from tests.saved_as import WAYS, every_way
from video_ssl.formats import selection
from video_ssl.formats.selection import TESTING, TRAINING, Selection


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def opened(path, usual=TRAINING, split=None, **options):
    videos = Selection(**options).open(path, split, usual)
    return {videos.path(i).name: videos.class_of(i) for i in range(len(videos))}


@every_way
def test_ucf101s_lists_read_the_same_however_they_were_saved(save, tmp_path):
    names = [f"{c}/v_{c}_g0{g}_c01.avi" for c in ("Yoyo", "Archery") for g in (1, 8)]
    touch(tmp_path / "UCF-101", *names)
    (lists := tmp_path / "ucfTrainTestlist").mkdir()
    save(lists / "classInd.txt", [(1, "Archery"), (2, "Yoyo")], ["number", "class"])
    save(lists / "trainlist01.txt", [(names[1], 2), (names[3], 1)], ["video", "label"])
    save(lists / "TestList01.TXT", [(names[0],), (names[2],)], ["video"])
    save(lists / "trainlist02.txt", [(names[0], 2), (names[2], 1)], ["video", "label"])
    save(lists / "mine.txt", [(names[0], 2), (names[2], 1)], ["video", "label"])
    early, late = ({f"v_{c}_g0{g}_c01.avi": c for c in ("Yoyo", "Archery")} for g in (1, 8))
    assert opened(tmp_path) == opened(tmp_path / "UCF-101", split_files=lists) == late
    assert opened(tmp_path, TESTING) == opened(tmp_path, fold=2) == early
    assert opened(lists / "TestList01.TXT", TESTING) == opened(lists / "mine.txt") == early


@every_way
def test_hmdb51s_lists_read_the_same_however_they_were_saved(save, tmp_path):
    names = ["#20_clap;_(1)_[x]&y.avi", "b.avi", "c.avi"]
    for label in ("clap", "brush_hair"):
        touch(tmp_path / label, *names)
        rows = list(zip(names, (1, 2, 0), strict=True))
        save(tmp_path / f"{label}_test_split1.txt", rows, ["video", "use"])
    for usual, name in ((TRAINING, names[0]), (TESTING, names[1])):
        videos = Selection().open(tmp_path, None, usual)
        assert list(videos.names) == [f"brush_hair/{name}", f"clap/{name}"]
        assert (videos.classes, videos.labels.tolist()) == (["brush_hair", "clap"], [0, 1])


@every_way
def test_kinetics_tables_read_the_same_however_they_were_saved(save, tmp_path, caplog):
    columns = ["label", "youtube_id", "time_start", "time_end", "split"]
    rows = [("yoga", "-3B32lodo2M", 59, 69, "train"), ("abseiling", "0wR5jVB-WPk", 0, 10, "train")]
    rows += [("yoga", "lost_video0", 1, 11, "train"), ("yoga", "12345678901", 5, 15, "validate")]
    names = ["-3B32lodo2M_000059_000069.mp4", "0wR5jVB-WPk_000000_000010.mp4"]
    touch(tmp_path / "clips", *names, "12345678901_000005_000015.mp4")
    table = save(tmp_path / "kinetics.csv", rows, columns)
    assert opened(tmp_path) == opened(table) == dict(zip(names, ("yoga", "abseiling"), strict=True))
    assert list(opened(tmp_path, TESTING)) == ["12345678901_000005_000015.mp4"]
    assert "lacks 1 of the 3 listed videos: lost_video0_000001_000011" in caplog.text


def test_kinetics_columns_are_found_by_name_and_labels_may_hold_spaces(tmp_path):
    touch(tmp_path, "aaaaaaaaaaa_000001_000011.mp4", "bbbbbbbbbbb_000002_000012.mp4")
    (tmp_path / "val.csv").write_text(
        'YouTube ID,time_start,time_end,label\naaaaaaaaaaa,1,11,"air, drumming"\n'
        "bbbbbbbbbbb,2.0,12.0,tai chi\n"
    )
    assert list(opened(tmp_path, TESTING).values()) == ["air, drumming", "tai chi"]
    (tmp_path / "val.csv").write_text(
        "label youtube_id time_start time_end\ntai chi aaaaaaaaaaa 1 11"
    )
    with pytest.raises(UserError, match=r"val\.csv, line 2: .* with commas"):
        opened(tmp_path, TESTING)
    (tmp_path / "val.csv").write_text("yoga,aaaaaaaaaaa,1,11,vall")
    with pytest.raises(UserError, match="line 1: there is no split `vall`"):
        opened(tmp_path, TESTING)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a b.MP4", "c.avi", "._c.avi", "notes.txt"], {"a b.MP4": "", "c.avi": ""}),
        (["run/a.mp4", "sit/day/b.mp4"], {"a.mp4": "run", "b.mp4": "sit"}),
        (["all/run/a.mp4", "all/sit/b.mp4"], {"a.mp4": "run", "b.mp4": "sit"}),
        (["run/a.mp4", "b.mp4"], {"a.mp4": "", "b.mp4": ""}),
        (["Train/x/a.mp4", "Train/y/b.mp4", "valid/x/c.mp4"], {"a.mp4": "x", "b.mp4": "y"}),
        (["videos/a.mp4", "videos_flow/a.mp4", "videos_flow/b.mp4"], {"a.mp4": ""}),
    ],
)
def test_plain_folders_give_their_classes_and_parts(names, expected, tmp_path):
    assert opened(touch(tmp_path, *names)) == expected


def test_a_list_finds_prepared_segments_and_never_a_namesake(tmp_path):
    touch(tmp_path, "x/1.part0000.mp4", "x/1.part0001.mp4", "y/1.mp4", "z/1.mp4")
    (listing := tmp_path / "list.txt").write_text("x/1.avi 7\ny/1.avi 8\n")
    assert opened(listing) == {"1.part0000.mp4": "7", "1.part0001.mp4": "7", "1.mp4": "8"}
    listing.write_text("x/1.part0001.mp4\nw/1.avi\n")
    with pytest.raises(UserError, match=r"lacks 1 of the 2 listed videos: w/1.*--skip-unreadable"):
        opened(listing)
    assert list(opened(listing, skip_missing=True)) == ["1.part0001.mp4"]
    listing.write_text("1.avi 7\n")
    with pytest.raises(UserError, match="could be any of"):
        opened(listing)


def test_held_out_videos_share_no_source_with_the_rest(tmp_path):
    groups = [f"v_A_g0{g}_c0{c}.avi" for g in range(4) for c in range(3)]
    touch(tmp_path, *groups, *(f"talk{t}.part000{n}.mp4" for t in range(4) for n in range(3)))
    kept, held = Selection().open(tmp_path, None, TRAINING).hold_out(0.5)
    assert (len(kept), len(held), len(set(held.sources()))) == (12, 12, 4)
    assert not {name[:7] for name in kept.names} & {name[:7] for name in held.names}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "val"}, "no val part. Choose train or all"),
        ({"fold": 2}, r"no --fold 2. Choose from \[1\]"),
    ],
)
def test_a_part_that_is_not_there_is_named(options, message, tmp_path):
    (touch(tmp_path, "A/a.avi") / "trainlist01.txt").write_text("A/a.avi 1\n")
    with pytest.raises(UserError, match=message):
        opened(tmp_path, **options)


FILES = {
    "trainlist01.txt": [("A/aaaaaaaaaaa_000001_000011.avi", 1), ("B/b.avi", 2)],
    "A_test_split1.txt": [("aaaaaaaaaaa_000001_000011.avi", 1), ("b.avi", 2)],
    "train.csv": [("A", "aaaaaaaaaaa", 1, 11, "train"), ("B", "bbbbbbbbbbb", 2, 12, "train")],
}


@given(st.sampled_from(list(FILES)), st.integers(0, 70), st.integers(0, 9), st.binary(max_size=6))
@capped
def test_any_damage_to_a_split_file_gives_videos_or_our_error(tmp_path, name, at, cut, junk):
    touch(tmp_path, "A/aaaaaaaaaaa_000001_000011.avi", "B/b.avi")
    clean = WAYS["commas"](tmp_path / name, FILES[name], []).read_bytes()
    (tmp_path / name).write_bytes(clean[:at] + junk + clean[at + cut :])
    try:
        assert set(opened(tmp_path / name)) <= {"aaaaaaaaaaa_000001_000011.avi", "b.avi"}
    except UserError as error:
        assert str(tmp_path) in str(error)


def test_a_row_without_a_label_among_labelled_ones_is_refused(tmp_path):
    touch(tmp_path, "x/a.mp4", "x/b.mp4")
    (tmp_path / "list.txt").write_text("x/a.mp4 run\nx/b.mp4\n")
    with pytest.raises(UserError, match=r"list\.txt, line 2: the label is missing"):
        opened(tmp_path / "list.txt")


def test_a_header_may_reorder_the_columns_or_lack_the_label(tmp_path):
    touch(tmp_path, "x/a.mp4", "y/b.mp4")
    (tmp_path / "classInd.txt").write_text("name,index\nrun,1\nsit,2\n")
    (tmp_path / "list.txt").write_text("label,length,video\n1,9,a.mp4\n2,9,b.mp4\n")
    assert opened(tmp_path / "list.txt") == {"a.mp4": "run", "b.mp4": "sit"}
    (tmp_path / "list.txt").write_text("length,video\n9,x/a.mp4\n9,y/b.mp4\n")
    assert opened(tmp_path / "list.txt") == {"a.mp4": "x", "b.mp4": "y"}


def test_unlisted_and_loose_videos_and_a_test_list_are_named(tmp_path, caplog):
    touch(tmp_path, "A/a.avi", "B/b.avi", "loose.avi")
    assert set(opened(tmp_path).values()) == {"A", "B"}
    assert "loose.avi. They are left out" in caplog.text
    assert set(opened(tmp_path, keeps_loose=True).values()) == {""}
    (tmp_path / "testlist01.txt").write_text("A/a.avi\nB/b.avi\n")
    opened(tmp_path, TESTING)
    assert "and are ignored: loose.avi" in caplog.text
    with pytest.raises(UserError, match="lists the test split"):
        opened(tmp_path / "testlist01.txt")


def test_videos_of_one_name_cost_no_more_than_others(tmp_path, monkeypatch):
    names = [f"{number}/clip.mp4" for number in range(100)]
    (touch(tmp_path, *names) / "list.txt").write_text("\n".join(names))
    monkeypatch.setattr(selection, "recording_of", counted := Mock(wraps=selection.recording_of))
    assert list(Selection().open(tmp_path / "list.txt", None, TRAINING).names) == names
    assert counted.call_count < 5 * len(names)
