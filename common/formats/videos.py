"""The video reader and writer. Frames are upright RGB, and no header's frame count is trusted."""

import bisect
import contextlib
import errno
import itertools
import shlex
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np

from ..doubts import doubt
from ..errors import UnreadableSample
from ..files import atomic_write, reading, utf8_path
from .archive_index import known_member
from .folders import is_file, open_file, span_of
from .held import HELD
from .names import VIDEO_SUFFIXES as VIDEO_SUFFIXES

if TYPE_CHECKING:
    from av import Packet, VideoFrame, VideoStream

MAX_SIDE, MAX_PIXELS = 16_384, 40_000_000
"""Of a frame, as it is stored and as it is scaled. 8K has 33 million pixels."""
MAX_FRAMES = 3_000_000
"""More than a day at 30 frames a second."""
_OF_DAMAGE = (errno.EIO, errno.EPERM, errno.EINVAL, errno.ENOENT, errno.ENOSYS, None)
"""FFmpeg also gives these for a damaged file. Reading its bytes tells if the disk is at fault."""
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


class _Timeline(NamedTuple):
    stamps: list[int]
    """Each frame's timestamp, in the order of showing."""
    keyframes: list[int]
    """The numbers of the frames at which decoding can start."""


class Video:
    """A video file, scaled while decoding if `short_side` is given.

    It holds no open file between calls, so loader workers can share it. Every fault of the file
    raises `UnreadableSample`.
    """

    def __init__(self, path: Path, short_side: int | None = None, threads: int = 1) -> None:
        self._threads = threads  # as a rule, the ranks and the workers are the threads
        self.path, self.short_side, self._held = path, short_side, HELD.get(str(path))

    @cached_property
    def rate(self) -> Fraction:
        """The mean number of frames a second, as the file states it."""
        if self._held is not None:
            return Fraction(_USUAL_RATE)
        with self._stream() as stream:
            return _rate(stream)

    def __len__(self) -> int:
        """The number of frames, counted in the file."""
        return self._length

    def times(self) -> np.ndarray:
        """The seconds at which each frame is shown, counted from the first, and at last the end."""
        last = 1 / self.rate
        if not self._timeline:
            return np.arange(len(self) + 1) * float(last)
        with self._stream() as stream:
            stamps = np.array(self._timeline.stamps)
            seconds = (stamps - stamps[0]) * float(stream.time_base or last)
        return np.append(seconds, seconds[-1] + float(last))

    def frames(self, every: int = 1, only: Container[int] | None = None) -> Iterator[Frame]:
        """Decode from the start, and yield the first of each `every` frames, or `only` some."""

        def is_wanted(number: int) -> bool:
            return number % every == 0 and (only is None or number in only)

        if self._held is not None:
            wanted = filter(is_wanted, range(len(self)))
            yield from (Frame(n, n / _USUAL_RATE, self._from_memory(n)) for n in wanted)
            return
        with self._stream() as stream:
            convert, start, time = self._converter(stream), None, 0.0
            for number, frame in enumerate(self._decode(stream)):
                start = (frame.time or 0.0) if start is None else start
                stated = (frame.time or 0.0) - start
                time = stated if stated > time or not number else time + float(1 / _rate(stream))
                if is_wanted(number):
                    yield Frame(number, time, convert(frame))
            if start is None:
                raise self._fault("holds no frames")

    def read(self, numbers: Sequence[int] | np.ndarray) -> np.ndarray:
        """These frames, in any order and with repeats, as (T, H, W, 3).

        Each is decoded once, from the keyframe before it where the timestamps allow seeking.
        """
        wanted = sorted({int(number) for number in numbers})
        if not (wanted and wanted[0] >= 0 and wanted[-1] < len(self)):
            raise IndexError(f"{self.path} has the frames 0 to {len(self) - 1}.")
        if self._held is not None:
            return np.stack([self._from_memory(int(number)) for number in numbers])
        found = self._seek(wanted, self._timeline) if self._timeline else None
        found = found or self._scan(wanted)
        return np.stack([found[int(number)] for number in numbers])

    def _from_memory(self, number: int) -> np.ndarray:
        """Scaled as a lossless file's frame would be."""
        import av

        assert self._held is not None
        if not self.short_side:
            return self._held[number]
        frame = av.VideoFrame.from_ndarray(self._held[number], "rgb24").reformat(format="bgr0")
        size = _shown_size(frame.width, frame.height, None, self.short_side)
        return frame.reformat(*size, "rgb24", threads=1).to_ndarray()

    @cached_property
    def _length(self) -> int:
        if self._held is not None:
            return len(self._held)
        if self._timeline:
            return len(self._timeline.stamps)
        with self._stream() as stream:
            if count := sum(1 for _ in self._decode(stream)):
                return count
        raise self._fault("holds no frames")

    @cached_property
    def _timeline(self) -> _Timeline | None:
        """Read from the packets, without decoding. None if they do not identify the frames."""
        if self._held is not None:
            return None
        with self._stream() as stream:
            # AVI stores no order of showing, so with B-frames its timestamps are guesses.
            if stream.container.format.name == "avi" and stream.codec_context.has_b_frames:
                return None
            shown: list[tuple[Any, bool]] = [
                (packet.pts, packet.is_keyframe)
                for packet in self._packets(stream)
                if packet.size and not packet.is_discard
            ]
        stamps = {stamp for stamp, _ in shown}
        if not shown or None in stamps or len(stamps) < len(shown):
            return None
        if not (shown[0][1] and shown[0][0] == min(stamps)):  # cut so that its start is undecodable
            return None
        shown.sort()
        keyframes = [number for number, (_, is_key) in enumerate(shown) if is_key]
        return _Timeline([stamp for stamp, _ in shown], keyframes)

    def _seek(self, wanted: list[int], timeline: _Timeline) -> dict[int, np.ndarray] | None:
        """None if the decoder does not give the frames that the packets promised."""
        found, position = {}, 0
        with self._stream() as stream:
            convert, decoded = self._converter(stream), self._decode(stream)
            for number in wanted:
                key = timeline.keyframes[bisect.bisect_right(timeline.keyframes, number) - 1]
                if key > position:
                    try:
                        stream.container.seek(timeline.stamps[key], stream=stream)  # type: ignore[attr-defined]
                    except Exception:  # not every container can seek
                        return None
                    decoded = self._decode(stream)
                stamp = timeline.stamps[number]
                frame = next((f for f in decoded if f.pts is None or f.pts >= stamp), None)
                if frame is None or frame.pts != stamp:
                    return None
                found[number], position = convert(frame), number + 1
        return found

    def _scan(self, wanted: list[int]) -> dict[int, np.ndarray]:
        with self._stream() as stream:
            convert, chosen = self._converter(stream), set(wanted)
            decoded = enumerate(itertools.islice(self._decode(stream), wanted[-1] + 1))
            found = {number: convert(frame) for number, frame in decoded if number in chosen}
        if len(found) < len(wanted):
            raise self._fault(f"is damaged: frame {wanted[len(found)]} cannot be decoded")
        return found

    @contextlib.contextmanager
    def _stream(self) -> Iterator["VideoStream"]:
        import av

        if not (known_member(self.path) or is_file(self.path)):
            raise UnreadableSample(f"{self.path} does not exist. Restore it, or remove its entry.")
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
                self._check_limits(streams[0])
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

    def _check_limits(self, stream: "VideoStream") -> None:
        """From the header, so that the refusal is quick."""
        stored = stream.codec_context.width, stream.codec_context.height
        for width, height in (stored, _shown_size(*stored, stream, self.short_side)):
            if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
                scaled = "" if (width, height) == stored else f", or {width} × {height} once scaled"
                raise UnreadableSample(
                    f"{self.path} is {stored[0]} × {stored[1]}{scaled}. A frame may have "
                    f"{MAX_SIDE:,} pixels on a side and {MAX_PIXELS:,} in all. Crop or shrink it."
                )
        if stream.frames > MAX_FRAMES and span_of(self.path).size > stream.frames:  # or it lies
            raise self._too_long()

    def _converter(self, stream: "VideoStream") -> "_Converter":
        if stream.codec_context.color_trc in _HDR_TRANSFERS:
            doubt(
                f"{self.path} is in HDR, so its frames would have pale colours. Convert it with `"
                f"ffmpeg -i {shlex.quote(str(self.path))} -vf {_TONE_MAP} sdr.mp4`."
            )
        return _Converter(stream, self.short_side)

    def _packets(self, stream: "VideoStream") -> Iterator["Packet"]:
        for count, packet in enumerate(stream.container.demux(stream)):  # type: ignore[attr-defined]
            if packet.is_corrupt:
                raise self._fault("is truncated or damaged")
            if count > MAX_FRAMES:
                raise self._too_long()
            yield packet

    def _decode(self, stream: "VideoStream") -> Iterator["VideoFrame"]:
        for packet in self._packets(stream):
            yield from stream.decode(packet)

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


class _Converter:
    """Decoded frames to RGB as a player shows them, all at the size of the first."""

    def __init__(self, stream: "VideoStream", short_side: int | None) -> None:
        from av.video.reformatter import VideoReformatter

        self._stream, self._short_side, self._reformatter = stream, short_side, VideoReformatter()
        self._size: tuple[int, int] | None = None

    def __call__(self, frame: "VideoFrame") -> np.ndarray:
        if self._size is None:
            self._size = _shown_size(frame.width, frame.height, self._stream, self._short_side)
            stated: Any = frame.side_data.get("DISPLAYMATRIX")
            self._matrix = np.frombuffer(stated, np.int32).astype(int) if stated else np.eye(3).flat
        pixels = self._reformatter.reformat(frame, *self._size, "rgb24", threads=1).to_ndarray()
        # The matrix shows the point (x, y) at (a·x + c·y, b·x + d·y): turned, mirrored, or both.
        a, b, c, d = self._matrix[[0, 1, 3, 4]]
        if abs(b) > abs(a):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])


def _shown_size(
    width: int, height: int, stream: "VideoStream | None", short_side: int | None
) -> tuple[int, int]:
    """With square pixels, and before it is turned."""
    wide = width * float((stream and stream.sample_aspect_ratio) or 1)
    scale = short_side / max(1, min(wide, height)) if short_side else 1
    return max(1, round(wide * scale)), max(1, round(height * scale))


def _rate(stream: "VideoStream") -> Fraction:
    stated = stream.average_rate or stream.guessed_rate or _USUAL_RATE
    return Fraction(stated.numerator, stated.denominator)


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
    kind = {".mkv": "matroska", ".m4v": "mp4"}.get(path.suffix.lower(), path.suffix.lower()[1:])
    with atomic_write(path, sync=False) as file, av.open(file, "w", format=kind) as container:
        stream: Any = container.add_stream(codec, rate, dict(options or {}))
        stream.width, stream.height = width, height
        stream.pix_fmt = pixel_format or ("yuv444p" if width % 2 or height % 2 else "yuv420p")
        for pixels in itertools.chain([first], remaining):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
