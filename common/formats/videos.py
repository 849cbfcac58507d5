"""The video reader and writer. Frames are upright RGB.

Frame n is the nth picture that the decoder gives from the start, at its own timestamp. Headers and
packets cannot tell that, so a video is decoded once to be counted, and each seek is checked.
"""

import bisect
import contextlib
import errno
import itertools
import shlex
import zlib
from array import array
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np

from ..doubts import doubt
from ..errors import UnreadableSample
from ..files import atomic_write, reading, utf8_path
from ..logs import warn_once
from .archive_index import known_member
from .archives import Span
from .folders import is_file, open_file, span_of
from .held import HELD
from .names import VIDEO_SUFFIXES as VIDEO_SUFFIXES

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream

MAX_SIDE, MAX_PIXELS = 16_384, 40_000_000
"""Of a frame, as it is stored and as it is scaled. 8K has 33 million pixels."""
MAX_FRAMES = 3_000_000
"""More than a day at 30 frames a second."""
_OF_DAMAGE = (errno.EIO, errno.EPERM, errno.EINVAL, errno.ENOENT, errno.ENOSYS, None)
"""FFmpeg also gives these for a damaged file. Reading its bytes tells if the disk is at fault."""
_MOST_DAMAGED = 0.2
"""Of a video's packets."""
_KEPT_FRAMES, _KEPT_BYTES = 400, 160 << 20
"""So much stays in memory from the pass that counts, so a short video is decoded only once."""
_USUAL_RATE = 25
_HDR_TRANSFERS = (16, 18)  # PQ and HLG
_TONE_MAP = "zscale=t=linear,format=gbrpf32le,tonemap=hable,zscale=p=709:t=709:m=709,format=yuv420p"

SEEKABLE_H264 = {
    **{"g": "16", "preset": "veryfast", "tune": "fastdecode"},  # frequent keyframes, for seeking
    **{"threads": "1", "x264-params": "cpu-independent=1"},  # or the bytes vary from run to run
}
"""Encoder options for videos that training will read."""


class Frame(NamedTuple):
    number: int
    """Counts the decoded frames from 0."""
    time: float
    """Seconds since the first frame."""
    pixels: np.ndarray
    """uint8, height × width × 3."""


@dataclass
class _Index:
    """What one pass from the start has found."""

    look: "_Look"
    times: array = field(default_factory=lambda: array("d"))
    """Of each frame, and at last the end."""
    marks: array = field(default_factory=lambda: array("I"))
    keyframes: list[int] = field(default_factory=list)
    key_stamps: list[int] = field(default_factory=list)


@dataclass
class _Packets:
    damaged: int = 0
    keys: set[int] = field(default_factory=set)
    """The timestamps of those at which decoding may start. Not all of them give a keyframe."""


@lru_cache(4096)
def _place_for_index(_: Span) -> list[_Index]:
    """Training opens a video again for each sample."""
    return []


class Video:
    """A video file, scaled while decoding if `short_side` is given.

    It holds no open file between calls, so loader workers can share it. Every fault of the file
    raises `UnreadableSample`. `likely` gives the frames that will be read, if the header's count is
    right; it only saves time.
    """

    def __init__(
        self,
        path: Path,
        short_side: int | None = None,
        threads: int = 1,
        likely: Callable[[int], Container[int]] = lambda _: range(_KEPT_FRAMES),
    ) -> None:
        self._threads = threads  # as a rule, the ranks and the workers are the threads
        self.path, self.short_side, self._held = path, short_side, HELD.get(str(path))
        self._likely, self._kept = likely, dict[int, "VideoFrame"]()

    def __len__(self) -> int:
        return len(self._index.marks if self._held is None else self._held)

    def times(self) -> np.ndarray:
        """The seconds at which each frame is shown, counted from the first, and at last the end."""
        if self._held is not None:
            return np.arange(len(self) + 1) / _USUAL_RATE
        return np.array(self._index.times)

    @property
    def rate(self) -> Fraction:
        """The mean number of frames a second."""
        return Fraction(len(self) / self.times()[-1]).limit_denominator(1001)

    def frames(
        self,
        every: int = 1,
        only: Callable[[int, float], bool] = lambda *_: True,
        keeps: bool = False,
    ) -> Iterator[Frame]:
        """From the start, the first of each `every` frames, or `only` some by number and time.

        It counts the video on the way. `keeps` holds the likely frames for a later `read`.
        """
        if self._held is not None:
            for number, time in enumerate(self.times()[:-1].tolist()):
                if number % every == 0 and only(number, time):
                    yield Frame(number, time, self._from_memory(number))
            return
        is_kept = self._kept and self._known() and len(self._kept) == len(self)
        kept = ((frame, self._index) for frame in self._kept.values())
        for number, (frame, index) in enumerate(kept if is_kept else self._pass(keeps)):
            if number % every == 0 and only(number, time := index.times[number]):
                yield Frame(number, time, self._convert(frame, index.look))

    def read(self, numbers: Sequence[int] | np.ndarray) -> np.ndarray:
        """These frames, in any order and with repeats, as (T, H, W, 3)."""
        wanted = sorted({int(number) for number in numbers})
        if not (wanted and wanted[0] >= 0 and wanted[-1] < len(self)):
            raise IndexError(f"{self.path} has the frames 0 to {len(self) - 1}.")
        if self._held is not None:
            return np.stack([self._from_memory(int(number)) for number in numbers])
        found: dict[int, np.ndarray] = {}
        for way in (self._recall, self._seek, self._scan):
            if missing := [number for number in wanted if number not in found]:
                found |= {n: self._convert(frame, self._index.look) for n, frame in way(missing)}
        if len(found) < len(wanted):
            raise self._fault("has changed while it was read")
        return np.stack([found[int(number)] for number in numbers])

    def _from_memory(self, number: int) -> np.ndarray:
        """Scaled as a lossless file's frame would be."""
        import av

        assert self._held is not None
        if not self.short_side:
            return self._held[number]
        frame = av.VideoFrame.from_ndarray(self._held[number], "rgb24").reformat(format="bgr0")
        size = _scaled(frame.width, frame.height, self.short_side)
        return frame.reformat(*size, "rgb24", threads=1).to_ndarray()

    def _known(self) -> list[_Index]:
        with reading(self.path):
            return _place_for_index(span_of(self.path))

    @cached_property
    def _index(self) -> _Index:
        self._require_file()
        if known := self._known():
            self._check_size(*known[0].look.size)
            return known[0]
        for _, index in self._pass(keeps=True):  # noqa: B007
            pass
        return index

    def _pass(self, keeps: bool) -> Iterator[tuple["VideoFrame", _Index]]:
        """Every frame, with the index as far as it has grown."""
        with self._stream() as stream:
            likely = self._likely(_stated_count(stream)) if keeps else ()
            room, clock, index, packets = _KEPT_BYTES, _Clock(stream), None, _Packets()
            for number, frame in enumerate(self._decode(stream, packets)):
                if number >= MAX_FRAMES:
                    raise self._too_long()
                index = index or _Index(_Look.of(frame, stream))
                index.times.append(clock.time_of(frame))
                index.marks.append(_mark_of(frame))
                is_key = frame.key_frame or frame.pts in packets.keys
                if is_key and (stamp := clock.stamp_of(frame)) is not None:
                    index.keyframes.append(number)
                    index.key_stamps.append(stamp)
                if number in likely and (room := room - _bytes_of(frame)) > 0:
                    self._kept[number] = frame
                yield frame, index
            if not index:
                raise self._fault("is damaged" if packets.damaged else "holds no frames")
            self._judge_damage(packets.damaged, len(index.marks), stream.frames)
            usual = np.median(np.diff(index.times)) if len(index.times) > 1 else 0
            index.times.append(index.times[-1] + (usual or clock.gap))
        self._known()[:] = [index]

    def _judge_damage(self, packets: int, frames: int, stated: int) -> None:
        if not packets:
            return
        lost = max(packets, stated - frames)  # a file that is cut off has only one damaged packet
        if lost > _MOST_DAMAGED * (frames + lost):
            raise self._fault(f"is truncated or damaged: {frames:,} frames of it can be decoded")
        warn_once(
            f"{self.path} has {packets:,} damaged packet(s), whose frames are lost. "
            f"The other {frames:,} frames are read."
        )

    def _recall(self, wanted: list[int]) -> Iterator[tuple[int, "VideoFrame"]]:
        return ((number, self._kept[number]) for number in wanted if number in self._kept)

    def _seek(self, wanted: list[int]) -> Iterator[tuple[int, "VideoFrame"]]:
        """Those that it finds. If a seek lands late or lacks references, it starts earlier."""
        import av

        index = self._index
        with self._stream() as stream:
            decoded, position = self._decode(stream, _Packets()), 0

            def find(number: int, tries: int) -> "VideoFrame | None":
                some = itertools.islice(decoded, tries)
                return next((f for f in some if _mark_of(f) == index.marks[number]), None)

            for number in wanted:
                key = bisect.bisect_right(index.keyframes, number) - 1
                is_ahead = key < 0 or index.keyframes[key] <= position
                frame = find(number, number - position + 1) if is_ahead else None
                for start in (key - back for back in (0, 1, 2, 4, 8) if back <= key):
                    if frame is not None:
                        break
                    try:
                        stream.container.seek(index.key_stamps[start], stream=stream)  # type: ignore[attr-defined]
                    except av.FFmpegError:  # not every container can seek
                        return
                    decoded = self._decode(stream, _Packets())
                    frame = find(number, number - index.keyframes[max(0, start - 1)] + 16)
                if frame is not None:
                    yield number, frame
                position = number + 1 if frame is not None else -1

    def _scan(self, wanted: list[int]) -> Iterator[tuple[int, "VideoFrame"]]:
        with self._stream() as stream:
            decoded = itertools.islice(self._decode(stream, _Packets()), wanted[-1] + 1)
            chosen = set(wanted)
            yield from ((n, frame) for n, frame in enumerate(decoded) if n in chosen)

    def _require_file(self) -> None:
        if not (known_member(self.path) or is_file(self.path)):
            raise UnreadableSample(f"{self.path} does not exist. Restore it, or remove its entry.")

    @contextlib.contextmanager
    def _stream(self) -> Iterator["VideoStream"]:
        import av

        self._require_file()
        try:
            # Only files: a playlist that is named like a video must not open addresses.
            with (
                _source(self.path) as source,
                av.open(source, "r", container_options={"protocol_whitelist": "file"}) as container,
            ):
                cover = av.stream.Disposition.attached_pic
                streams = [s for s in container.streams.video if not s.disposition & cover]
                if not streams or streams[0].codec_context is None:
                    raise self._fault("has no video track that can be decoded")
                streams[0].codec_context.thread_count = self._threads
                if self._threads > 1:
                    streams[0].codec_context.thread_type = "AUTO"
                self._check_header(streams[0])
                yield streams[0]
        except (av.FFmpegError, OSError) as error:
            with reading(self.path):
                if isinstance(error, OSError) and error.errno not in _OF_DAMAGE:
                    raise
                with open_file(self.path) as file:
                    if not file.read(1):
                        raise self._fault("is empty") from None
                    while error.errno == errno.EIO and file.read(1 << 20):
                        pass
            raise self._fault(f"is damaged or not a video ({error.strerror})") from None

    def _check_header(self, stream: "VideoStream") -> None:
        """So that the refusal is quick."""
        context = stream.codec_context
        self._check_size(context.width * _pixel_shape(stream), context.height)
        if stream.frames > MAX_FRAMES and span_of(self.path).size > stream.frames:  # or it lies
            raise self._too_long()

    def _check_size(self, wide: float, high: int) -> None:
        stored = round(wide), high
        for width, height in (stored, _scaled(wide, high, self.short_side)):
            if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
                scaled = "" if (width, height) == stored else f", or {width} × {height} once scaled"
                raise UnreadableSample(
                    f"{self.path} is {stored[0]} × {stored[1]}{scaled}. A frame may have "
                    f"{MAX_SIDE:,} pixels on a side and {MAX_PIXELS:,} in all. Crop or shrink it."
                )

    def _decode(self, stream: "VideoStream", packets: _Packets) -> Iterator["VideoFrame"]:
        """It passes over the packets that the decoder refuses."""
        import av

        for packet in stream.container.demux(stream):  # type: ignore[attr-defined]
            try:
                frames, is_damaged = stream.decode(packet), packet.is_corrupt
            except av.FFmpegError:
                frames, is_damaged = [], True
            packets.damaged += is_damaged
            if packet.is_keyframe and packet.pts is not None:
                packets.keys.add(packet.pts)
            yield from frames

    @cached_property
    def _reformatter(self) -> Any:
        from av.video.reformatter import VideoReformatter

        return VideoReformatter()

    def _convert(self, frame: "VideoFrame", look: "_Look") -> np.ndarray:
        """To RGB as a player shows it."""
        if frame.color_trc in _HDR_TRANSFERS:
            doubt(
                f"{self.path} is in HDR, so its frames would have pale colours. Convert it with `"
                f"ffmpeg -i {shlex.quote(str(self.path))} -vf {_TONE_MAP} sdr.mp4`."
            )
        size = _scaled(*look.size, self.short_side)
        pixels = self._reformatter.reformat(frame, *size, "rgb24", threads=1).to_ndarray()
        a, b, c, d = look.matrix
        if abs(b) > abs(a):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])

    def _too_long(self) -> UnreadableSample:
        return UnreadableSample(f"{self.path} has over {MAX_FRAMES:,} frames. Cut it into parts.")

    def _fault(self, problem: str) -> UnreadableSample:
        return UnreadableSample(f"{self.path} {problem}. Replace or remove it.")


@contextlib.contextmanager
def _source(path: Path) -> Iterator[str | BinaryIO]:
    if known_member(path):
        with open_file(path) as member:
            yield member
    else:
        with utf8_path(path.absolute()) as name:
            yield f"file:{name}"


class _Look(NamedTuple):
    """The first frame's holds for all, since a recording may change its size."""

    size: tuple[float, int]
    """With square pixels, and before it is turned."""
    matrix: list[int]
    """It shows the point (x, y) at (a·x + c·y, b·x + d·y): turned, mirrored, or both."""

    @classmethod
    def of(cls, frame: "VideoFrame", stream: "VideoStream") -> "_Look":
        stated: Any = frame.side_data.get("DISPLAYMATRIX")
        matrix = np.frombuffer(stated, np.int32)[[0, 1, 3, 4]].tolist() if stated else [1, 0, 0, 1]
        return cls((frame.width * _pixel_shape(stream), frame.height), matrix)


class _Clock:
    """Time goes on as before where a timestamp is missing, or goes back as in joined files."""

    def __init__(self, stream: "VideoStream") -> None:
        self._unit = float(stream.time_base or 0)
        self._is_avi = stream.container.format.name == "avi"  # it stores no order of showing
        self.gap = 1 / float(stream.average_rate or _USUAL_RATE)  # until two frames tell it
        self._last: float | None = None
        self._offset = 0.0

    def stamp_of(self, frame: "VideoFrame") -> int | None:
        return frame.dts if self._is_avi else frame.pts

    def time_of(self, frame: "VideoFrame") -> float:
        last, stamp = self._last, self.stamp_of(frame)
        time = 0.0 if last is None else last + self.gap
        if stamp is not None:
            stated = stamp * self._unit - self._offset
            if last is not None and stated > last:
                time, self.gap = stated, stated - last
            elif last is not None and not frame.key_frame:  # damage has held it back
                time = last
            else:
                self._offset = stamp * self._unit - time
        self._last = time
        return time


def _mark_of(frame: "VideoFrame") -> int:
    """A checksum of its timestamp and of 128 or more rows, by which it is known after a seek."""
    form, mark = frame.format, (frame.pts or 0) & 0xFFFFFFFF
    depth = -(-(form.components[0].bits if form.is_planar else form.padded_bits_per_pixel) // 8)
    for plane in frame.planes:
        rows = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)  # type: ignore[call-overload]
        some = rows[:: max(1, frame.height // 128), : plane.width * depth]
        mark = zlib.crc32(some.tobytes(), mark)
    return mark


def _bytes_of(frame: "VideoFrame") -> int:
    return sum(plane.buffer_size for plane in frame.planes)


def _stated_count(stream: "VideoStream") -> int:
    seconds = (stream.container.duration or 0) / 1e6  # type: ignore[attr-defined]
    return stream.frames or max(1, round(seconds * float(stream.average_rate or _USUAL_RATE)))


def _pixel_shape(stream: "VideoStream") -> float:
    return float(stream.sample_aspect_ratio or 1)


def _scaled(width: float, height: int, short_side: int | None) -> tuple[int, int]:
    scale = short_side / max(1, min(width, height)) if short_side else 1
    return max(1, round(width * scale)), max(1, round(height * scale))


def write_video(
    path: Path,
    frames: Iterable[np.ndarray],
    rate: Fraction | int = _USUAL_RATE,
    codec: str = "libx264",
    pixel_format: str | None = None,
    options: Mapping[str, str] | None = None,
) -> None:
    """Write RGB frames atomically, in the container of the name's ending.

    `options` go to the encoder, as in `{"crf": "18", "g": "16"}`. By default colour is stored at
    half the resolution, unless a side is odd.
    """
    import av

    remaining = iter(frames)
    first = next(remaining)
    height, width = first.shape[:2]
    ending = path.suffix.lower()[1:]
    kind = {"mkv": "matroska", "m4v": "mp4", "ts": "mpegts"}.get(ending, ending)
    with atomic_write(path, sync=False) as file, av.open(file, "w", format=kind) as container:
        pixel_format = pixel_format or ("yuv444p" if width % 2 or height % 2 else "yuv420p")
        picture: Any = {"width": width, "height": height, "pix_fmt": pixel_format}
        stream: Any = container.add_stream(codec, rate, dict(options or {}), **picture)
        for pixels in itertools.chain([first], remaining):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
