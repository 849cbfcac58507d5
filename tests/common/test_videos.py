import contextlib
import wave
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common.doubts import going_on
from common.errors import UnreadableSample, UserError
from common.formats import videos
from common.formats.videos import Video, write_video

from .fields import write_fields


@pytest.fixture(autouse=True)
def keeping_no_frames(monkeypatch):
    """Or these short videos would never be sought."""
    monkeypatch.setattr(videos, "_KEPT_FRAMES", 0)


@pytest.fixture
def seen(monkeypatch):
    """The timestamp of every picture that a decoder gives."""
    stamps, decode = [], Video._decode
    monkeypatch.setattr(
        Video, "_decode", lambda *given: (stamps.append(f.pts) or f for f in decode(*given))
    )
    return stamps


def moving(count, height=32, width=48):
    """Frames that all differ, with a white corner at the top left."""
    for number in range(count):
        pixels = np.full((height, width, 3), (40, 4 * number, 90), np.uint8)
        pixels[:8, :8] = 255
        pixels[-8:, number % width] = 200
        yield pixels


def decoded(path):
    with av.open(path) as container:
        stream = container.streams.video[0]
        width = round(stream.codec_context.width * (stream.sample_aspect_ratio or 1))
        return np.stack(
            [f.to_ndarray(format="rgb24", width=width) for f in container.decode(stream)]
        )


def remux(source, target, rotation=0, stamp=lambda pts: pts, **options):
    with av.open(source) as old, av.open(target, "w", options=options) as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        if rotation:
            stream.set_display_rotation(rotation)
        for packet in old.demux(video=0):
            if packet.size:
                packet.pts, packet.dts, packet.stream = stamp(packet.pts), stamp(packet.dts), stream
                new.mux(packet)
    return target


def assert_seeking_equals_decoding(path):
    video, expected = Video(path), decoded(path)
    assert len(video) == len(expected)
    assert np.array_equal([frame.pixels for frame in video.frames()], expected)
    rng = np.random.default_rng(0)
    for numbers in ([0], [len(video) - 1], *rng.integers(len(video), size=(4, 5))):
        assert np.array_equal(video.read(numbers), expected[numbers])


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a b.MP4", "libx264", {"g": "8"}),
        ("open.mp4", "libx264", {"x264-params": "open-gop=1:keyint=8:b-adapt=0"}),
        ("a:b.mkv", "libx264", {"g": "8"}),
        ("plain.avi", "mpeg4", {"g": "8"}),
        ("reordered.avi", "mpeg4", {"g": "8", "bf": "2"}),
        ("h264.avi", "libx264", {"g": "8"}),
        ("a.webm", "libvpx-vp9", {"g": "8", "deadline": "realtime"}),
    ],
)
def test_frames_read_by_seeking_equal_a_full_decode(name, codec, options, tmp_path):
    write_video(tmp_path / name, moving(40), codec=codec, options=options)
    assert len(Video(tmp_path / name)) == 40
    assert_seeking_equals_decoding(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "frames"), [("tree.avi", 68), ("carphone_pristine.mp4", 120), ("bikes.mp4", 250)]
)
def test_real_videos_are_counted_and_sought(real_data, name, frames):
    assert len(Video(real_data / "video" / name)) == frames
    assert_seeking_equals_decoding(real_data / "video" / name)


KINDS = {
    "mp4": ("libx264", "libx265", "mpeg4"),
    "mov": ("libx264", "mjpeg"),
    "mkv": ("libx264", "mpeg2video", "ffv1"),
    "webm": ("libvpx", "libvpx-vp9"),
    "avi": ("libx264", "mpeg4"),
    "ts": ("libx264", "libx265", "mpeg2video", "mpeg4"),
    "mpg": ("mpeg1video", "mpeg2video"),
    "flv": ("libx264",),
}
X264 = ("", "open-gop=1", "intra-refresh=1:bframes=0", "interlaced=1", "b-pyramid=2:b-adapt=0")


def record(path, codec, stamps, gop=8, b_frames=2, x264="", trim=0):
    """A sliding texture at these 25ths of a second. `trim` cuts as `ffmpeg -ss -c copy` does."""
    blocks = np.random.default_rng(0).integers(256, size=(6, 8 + len(stamps) // 4, 3), dtype="u1")
    strip = blocks.repeat(8, 0).repeat(8, 1)
    options = {"g": str(gop), "threads": "1"} | {
        "libx264": {"bf": str(b_frames), "x264-params": f"scenecut=0:{x264}".strip(":")},
        "libx265": {"x265-params": f"bframes={b_frames}:log-level=0:pools=none:frame-threads=1"},
        "mpeg4": {"bf": str(b_frames)},
        "mpeg2video": {"bf": str(b_frames)},
    }.get(codec, {})
    kind = {".ts": "mpegts", ".mpg": "mpeg", ".mkv": "matroska"}.get(path.suffix, path.suffix[1:])
    form = "yuvj420p" if codec == "mjpeg" else "yuv420p"
    with av.open(path, "w", format=kind) as file:
        stream = file.add_stream(codec, 25, options, width=64, height=48, pix_fmt=form)
        packets = []
        for number, stamp in enumerate(stamps):
            frame = av.VideoFrame.from_ndarray(strip[:, 2 * number : 2 * number + 64].copy())
            frame.pts = int(stamp)
            packets += stream.encode(frame)
        packets += stream.encode()
        for packet in packets[trim if kind == "mpegts" else 0 :]:  # a broadcast starts anywhere
            if kind in ("mp4", "mov"):
                packet.pts, packet.dts = packet.pts - trim, packet.dts - trim
            file.mux(packet)
    return path


def damage(path, packets):
    with av.open(path) as file, path.open("r+b") as raw:
        for place in np.array([p.pos for p in file.demux(video=0) if p.size])[packets]:
            raw.seek(place), raw.write(b"\xff" * 8)


def pictures_of(path):
    """The rule, written plainly."""
    pictures = []
    with av.open(path) as file:
        for packet in file.demux(video=0):
            with contextlib.suppress(av.FFmpegError):
                pictures += packet.decode()
    return pictures


@settings(max_examples=80)
@given(
    st.sampled_from([(ending, codec) for ending in KINDS for codec in KINDS[ending]]),
    st.fixed_dictionaries(
        {
            "gop": st.sampled_from([1, 6, 15]),
            "b_frames": st.integers(0, 3),
            "x264": st.sampled_from(X264),
            "trim": st.sampled_from([0, 0, 3, 7]),
        }
    ),
    st.booleans(),
    st.lists(st.floats(0, 1), min_size=1, max_size=6),
)
def test_frame_n_is_the_decoders_nth_picture(tmp_path_factory, kind, how, varies, places):
    (ending, codec), rng = kind, np.random.default_rng(0)
    varies &= ending not in ("avi", "mpg")  # they have no variable rate
    stamps = np.cumsum(rng.choice([1, 1, 2, 9], 48) if varies else np.ones(48, int))
    path = record(
        tmp_path_factory.mktemp("kinds") / f"a.{ending}", codec, stamps - stamps[0], **how
    )
    expected = np.stack([picture.to_ndarray(format="rgb24") for picture in pictures_of(path)])
    video, frames = Video(path), list(Video(path).frames())
    assert len(video) == len(expected) > 24
    assert np.array_equal([frame.pixels for frame in frames], expected)
    numbers = [round(place * (len(video) - 1)) for place in places]
    assert np.array_equal(video.read(numbers), expected[numbers])
    is_cut = ending == "ts" and how["trim"]  # its first pictures may be the decoder's inventions
    shown, times = stamps[-24 if is_cut else -len(video) :], video.times()[:-1]
    assert times[0] == 0
    assert np.diff(times[-len(shown) :]) == pytest.approx(np.diff(shown) / 25, abs=1e-3)
    assert [frame.time for frame in frames] == times.tolist()


@pytest.mark.parametrize(
    ("name", "codec", "how"),
    [
        ("a.mp4", "libx264", {}),
        ("trimmed.mp4", "libx264", {"trim": 5}),
        ("refreshed.mp4", "libx264", {"x264": "intra-refresh=1:bframes=0"}),
        ("interlaced.ts", "libx264", {"x264": "interlaced=1", "trim": 3}),
        ("a.ts", "mpeg4", {}),
        ("a.avi", "libx264", {}),
        ("b.avi", "mpeg4", {}),
        ("a.mpg", "mpeg2video", {}),
        ("a.webm", "libvpx", {}),
    ],
)
def test_a_seek_costs_the_same_at_any_position(name, codec, how, seen, tmp_path):
    path = record(tmp_path / name, codec, range(400), **how)
    assert len(Video(path)) == len(seen)
    for number in (3, 100, 201, 390):
        seen.clear()
        Video(path).read([number])  # another object: the file is not counted again
        assert 1 <= len(seen) <= (12 if name == "a.mp4" else 150)


def test_a_short_video_and_the_likely_frames_are_decoded_once(seen, tmp_path, monkeypatch):
    monkeypatch.setattr(videos, "_KEPT_FRAMES", 40)
    some = (short := Video(record(tmp_path / "short.mp4", "libx264", range(40)))).read([39, 2, 20])
    assert np.array_equal([frame.pixels for frame in short.frames()][2::18][:2], some[1:])
    Video(record(tmp_path / "long.mp4", "libx264", range(90)), likely=lambda n: [n - 1]).read([89])
    assert len(seen) == 40 + 90


def test_the_two_fields_of_a_camcorder_s_frame_are_one_frame(tmp_path):
    video = Video(write_fields(tmp_path / "00001.mts", 40))
    greys = [frame.pixels[0, 0, 0] for frame in video.frames()]
    assert (len(video), video.rate, len(set(greys))) == (40, 25, 40)
    for numbers in ([10], [11], [10, 12], [39]):
        assert video.read(numbers)[:, 0, 0, 0].tolist() == [greys[n] for n in numbers]


def test_joined_recordings_keep_their_first_size_and_their_time_goes_on(tmp_path):
    write_video(small := tmp_path / "small.ts", moving(20, 16, 24), options={"g": "4"})
    write_video(large := tmp_path / "large.ts", moving(20), options={"g": "4"})
    (path := tmp_path / "joined.ts").write_bytes(large.read_bytes() + small.read_bytes())
    video, frames = Video(path), list(Video(path).frames())
    assert video.times() == pytest.approx(np.arange(41) / 25)
    for number in (5, 30):
        assert frames[number].pixels.shape == (32, 48, 3)
        assert np.array_equal(video.read([number])[0], frames[number].pixels)


@pytest.mark.parametrize("packets", [[21], [24, 60], range(10, 100, 2)])
def test_a_few_damaged_packets_cost_their_frames_and_many_the_video(packets, tmp_path, caplog):
    path = record(tmp_path / "a.mp4", "libx264", range(100))
    damage(path, packets)
    if len(packets) > 20:
        with pytest.raises(UnreadableSample, match="is truncated or damaged"):
            len(Video(path))
        return
    expected = [picture.to_ndarray(format="rgb24") for picture in pictures_of(path)]
    video = Video(path)
    assert 80 < len(video) == len(expected) <= 100 - len(packets)
    assert all(np.array_equal(video.read([n])[0], each) for n, each in enumerate(expected))
    assert video.times()[-1] == pytest.approx(4)
    assert caplog.text.count(f"a.mp4 has {len(packets)} damaged packet") == 1


def test_a_log_curve_and_a_title_that_is_no_utf_8_do_no_harm(tmp_path):
    path = record(tmp_path / "a.mp4", "libx264", range(9), x264="transfer=log100")
    content = path.read_bytes()
    assert b"Lavf" in content
    path.write_bytes(content.replace(b"Lavf", b"\xff\xfe\xe9t"))
    assert Video(path).read([7]).shape == (1, 48, 64, 3)


@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_a_phones_rotation_is_undone_as_opencv_does(rotation, tmp_path):
    write_video(tmp_path / "a.mp4", moving(3))
    path = remux(tmp_path / "a.mp4", tmp_path / "phone.mov", rotation)
    (capture := cv2.VideoCapture(str(path))).set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    expected = capture.read()[1][..., ::-1]
    for pixels in (next(Video(path).frames()).pixels, Video(path).read([0])[0]):
        assert pixels.shape == expected.shape
        assert np.abs(pixels - expected.astype(int)).mean() < 3
        assert pixels[2, 2].min() < 200


def test_times_follow_a_variable_frame_rate(tmp_path):
    write_video(tmp_path / "a.mp4", moving(6), rate=8, options={"bf": "0"})
    path = remux(tmp_path / "a.mp4", tmp_path / "b.mp4", stamp=lambda pts: pts * pts // 2048)
    frames = list(Video(path).frames(every=2))
    assert [(frame.number, frame.time) for frame in frames] == [(0, 0), (2, 0.5), (4, 2)]
    assert_seeking_equals_decoding(path)


def test_one_odd_sized_frame_is_scaled_in_the_decoder(tmp_path):
    write_video(tmp_path / "a.mp4", moving(1, 33, 67), rate=Fraction(30000, 1001))
    video = Video(tmp_path / "a.mp4", short_side=11)
    assert (len(video), video.rate) == (1, Fraction(30000, 1001))
    assert video.read([0, 0]).shape == (2, 11, 22, 3)
    with pytest.raises(IndexError):
        video.read([1])


@pytest.mark.parametrize("use", [len, lambda video: list(video.frames())])
def test_broken_files_are_named(use, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(10, 32, 32, 3), dtype=np.uint8)
    write_video(tmp_path / "a.mp4", noise)
    streamable = remux(tmp_path / "a.mp4", tmp_path / "b.mp4", movflags="faststart").read_bytes()
    contents = {"empty": b"", "text": b"hello", "cut": streamable[: len(streamable) * 2 // 3]}
    contents["headless"] = (tmp_path / "a.mp4").read_bytes()[:2000]
    for name, content in contents.items():
        (tmp_path / f"{name}.mp4").write_bytes(content)
    with wave.open(str(tmp_path / "sound.mp4"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    for name in [*contents, "sound", "missing"]:
        with pytest.raises(UnreadableSample, match=rf"{name}\.mp4 "):
            use(Video(tmp_path / f"{name}.mp4"))


@settings(max_examples=40)
@given(st.sampled_from(["mp4", "avi", "mkv"]), st.floats(0, 1), st.binary(max_size=4))
def test_any_damage_gives_frames_or_our_error(tmp_path, kind, where, junk):
    if not (clean := tmp_path / f"clean.{kind}").exists():
        write_video(clean, moving(12), options={"g": "4"})
    content, path = clean.read_bytes(), tmp_path / f"damaged.{kind}"
    at = int(where * len(content))
    path.write_bytes(content[:at] + (junk and junk + content[at + len(junk) :]))
    try:
        video = Video(path, short_side=16)
        assert video.read([len(video) - 1]).ndim == 4
        assert list(video.frames())
    except UnreadableSample as error:
        assert str(path) in str(error)


@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
@pytest.mark.parametrize(("hflip", "vflip"), [(True, False), (False, True)])
def test_a_mirror_flag_is_applied_after_the_rotation(rotation, hflip, vflip, tmp_path):
    write_video(plain := tmp_path / "plain.mp4", moving(2))
    with av.open(plain) as old, av.open(tmp_path / "phone.mp4", "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        stream.set_display_rotation(rotation, hflip=hflip, vflip=vflip)
        for packet in filter(lambda packet: packet.size, old.demux(video=0)):
            packet.stream = stream
            new.mux(packet)
    expected = np.flip(np.rot90(decoded(plain), rotation // 90, (1, 2)), 2 if hflip else 1)
    assert np.array_equal(Video(tmp_path / "phone.mp4").read([0, 1]), expected)


def write_with(path, **facts):
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", 25, width=48, height=32)
        for name, value in facts.items():
            setattr(stream.codec_context, name, value)
        for pixels in moving(2):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        file.mux(stream.encode())
    return path


def test_pixels_that_are_not_square_are_stretched_as_a_player_does(tmp_path):
    path = write_with(tmp_path / "wide.mp4", sample_aspect_ratio=Fraction(4, 3))
    assert Video(path).read([0]).shape == (1, 32, 64, 3)
    assert next(Video(path, short_side=16).frames()).pixels.shape == (16, 32, 3)


@pytest.mark.parametrize(("transfer", "warnings"), [(1, 0), (16, 1), (18, 1)])
def test_hdr_is_refused_with_a_command_that_converts_it(transfer, warnings, tmp_path, caplog):
    video = Video(write_with(tmp_path / "phone.mp4", color_trc=transfer))
    if warnings:
        with pytest.raises(UserError, match=r"is in HDR.* `ffmpeg -i .*tonemap"):
            video.read([0])
    with going_on(bool(warnings)):
        video.read([0]), video.read([1])
    assert caplog.text.count("phone.mp4 is in HDR") == warnings


def test_a_video_past_the_limits_is_refused_from_its_header(tmp_path, monkeypatch):
    write_video(strip := tmp_path / "strip.mp4", moving(3, 16, 1400))
    assert Video(strip, short_side=32).read([0]).shape == (1, 32, 2800, 3)
    monkeypatch.setattr(Video, "_decode", None)
    with pytest.raises(UnreadableSample, match="is 1400 × 16, or 22400 × 256 once scaled"):
        len(Video(strip, short_side=256))
    monkeypatch.setattr(videos, "MAX_FRAMES", 2)
    videos._place_for_index.cache_clear()
    with pytest.raises(UnreadableSample, match="has over 2 frames"):
        len(Video(strip))
