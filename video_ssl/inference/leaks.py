"""Noticing that a model is scored on videos that it has learnt from."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from common.doubts import doubt, going_on
from common.errors import UserError, name_some
from common.formats.folders import exists, hiding
from common.logs import log, quietly

from ..dataset import selection_of
from ..formats.catalogue import Catalogue
from ..formats.selection import TRAINING, Selection
from ..options import VideoConfig


def holds_trained_videos(
    runs: Sequence[VideoConfig], path: Path, videos: Catalogue, selection: Selection
) -> bool:
    """`runs` made the model. `videos` are what `selection` chose from `path`."""
    # A published set's names are unique, so they also match in a copy or a prepared folder.
    by_name = selection.has_split_files(path)

    def sources(some: Catalogue) -> list[str]:
        return [source.rpartition("/")[2] if by_name else source for source in some.sources()]

    for run in runs:
        if (training := _training_videos(run)) is None:
            if by_name and run.data and run.fold != selection.fold:
                doubt(
                    f"The model was trained on --fold {run.fold}. If {path} is that data set, "
                    f"--fold {selection.fold} scores videos that it was trained on. Drop --fold."
                )
            continue
        trained = set(sources(training))
        if shared := [
            n for n, s in zip(videos.names, sources(videos), strict=True) if s in trained
        ]:
            fix = f" Use --fold {run.fold}." if run.fold != selection.fold else ""
            log.warning(
                f"The model was trained on {len(shared):,} of the {len(videos):,} videos that are "
                f"scored, or on their recordings: {name_some(shared, 3)}.{fix}"
            )
            return True
    return False


def _training_videos(run: VideoConfig) -> Catalogue | None:
    """None if its data is no longer where it was."""
    if run.data and exists(run.data):
        with quietly(), going_on(True), hiding(run.kept_apart), contextlib.suppress(UserError):
            videos = selection_of(run, skip_missing=True).open(run.data, run.split, TRAINING)
            return videos.hold_out(run.val_fraction)[0] if run.val_fraction else videos
    return None
