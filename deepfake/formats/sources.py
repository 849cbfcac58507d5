"""Which real video a fake was made from. The two must lie on one side of a split."""

import re
from collections.abc import Container, Sequence
from pathlib import PurePosixPath

from common.doubts import doubt
from common.errors import name_some
from common.formats.images import IMAGE_SUFFIXES
from common.seeds import held_out

from .catalogue import Catalogue, Entry

_FRAME_NUMBER = re.compile(r"(?<=.)[_ .-](frame|f)?[_ -]?\d+$", re.IGNORECASE)


def original_of(name: str, real: Container[str]) -> str | None:
    """A fake ann_bob is taken to be made from ann."""
    words = name.split("_")
    starts = ("_".join(words[:count]) for count in range(len(words), 0, -1))
    return next((start for start in starts if start in real), None)


def _stem(entry: Entry) -> str:
    name = PurePosixPath(entry.name)
    return name.stem if name.suffix.lower() in IMAGE_SUFFIXES else name.name


def _real_sources(entries: Sequence[Entry]) -> dict[str, str]:
    """By each name that it goes by. Loose images ann_1 and ann_2 are frames of one video."""
    real = [entry for entry in entries if not entry.is_fake]
    loose = [_stem(entry) for entry in real if entry.path.suffix.lower() in IMAGE_SUFFIXES]
    videos = {stem: _FRAME_NUMBER.sub("", stem) for stem in loose}
    if len(set(videos.values())) < 2:  # img_1 and img_2 say nothing
        videos = {}
    return {name: name for name in (*map(_stem, real), *videos.values())} | videos


def _sources(videos: Catalogue) -> list[str | None]:
    """Of each entry. None for a fake whose name tells no original."""
    if videos.layout != Catalogue.layout:  # a published set says it
        return [entry.source for entry in videos.entries]
    real = _real_sources([*videos.entries, *videos.absent])
    return [real.get(original_of(_stem(entry), real) or "") for entry in videos.entries]


def hold_out(
    videos: Catalogue, fraction: float, by_names: bool = True
) -> tuple[Catalogue, Catalogue]:
    """The videos to train on, and those to validate on. A fake stays with its original."""
    found = _sources(videos) if by_names else [entry.source for entry in videos.entries]
    rows = list(zip(videos.entries, found, strict=True))
    if strays := [entry.name for entry, source in rows if source is None]:
        doubt(
            f"--val-fraction must keep a fake beside its original, and {len(strays):,} fake(s) in "
            f"{videos} match no real video: {name_some(strays, 3)}. Name the fakes of ann as "
            "ann_…, or split them yourself and pass --val-data."
        )
    kinds: dict[str, set[bool]] = {}
    for entry, source in rows:
        kinds.setdefault(source or entry.source, set()).add(entry.is_fake)
    held = set()
    # Where names do not link fakes to originals, this still holds back some of each class.
    for kind in ({False, True}, {False}, {True}):
        sources = sorted(source for source in kinds if kinds[source] == kind)
        mask = held_out(len(sources), fraction)
        held |= {source for source, chosen in zip(sources, mask, strict=True) if chosen}
    training = [entry for entry, source in rows if (source or entry.source) not in held]
    validation = [entry for entry, source in rows if (source or entry.source) in held]
    return (
        videos.with_entries(training, split=f"--val-fraction {fraction} training"),
        videos.with_entries(validation, split=f"--val-fraction {fraction} validation", absent=()),
    )


def refuse_shared_sources(training: Catalogue, validation: Catalogue) -> None:
    """Refuse a fake that has no original on its own side, and is named after one on the other."""
    for own, other in ((training, validation), (validation, training)):
        real, rows = _real_sources(other.entries), zip(own.entries, _sources(own), strict=True)
        if parted := [e.name for e, source in rows if not source and original_of(_stem(e), real)]:
            doubt(
                f"The originals of {name_some(parted, 3)}, in {own}, lie in {other}. "
                "Keep a fake on its original's side."
            )
