"""Which way lines of writing are meant, told by how sure a reader is of them each way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from ..pages.canvas import no_taller
from ..text.reader import Reading, mean_confidence

FEW, MANY = 3, 12
"""Lines for a first look, and for a second where that is not clear."""
_WIDEST = 12
"""Of a piece that is read, in its heights."""
_FAINT = 0.35
"""Ink that takes less of the paper's light may show through from the other side."""
_LEAST_LEAD = 0.03
"""In confidence, of a page that has only such ink. Blurred, it reads about as well every way."""
ROUND, MIRRORS = -1, (0, 1)
"""As `cv2.flip` takes them."""


@dataclass(frozen=True)
class Judge:
    glance: Callable[[Sequence[np.ndarray]], list[Reading]]

    def sureness(self, lines: Sequence[np.ndarray], count: int, flip: int | None = None) -> float:
        """The confidence in the middles of the longest lines."""
        pieces = [piece if flip is None else cv2.flip(piece, flip) for piece in _of(lines, count)]
        return mean_confidence([one[:2] for one in self.glance(pieces)]) if pieces else 0.0

    def is_negative(self, lines: Sequence[np.ndarray]) -> bool:
        """The reader has the last word, since it may have been trained on negatives."""
        if sum(piece.mean() - np.median(piece) for piece in _of(lines, FEW)) <= 0:
            return False
        as_it_is, inverted = (
            max(self.sureness(own, MANY), self.sureness(own, MANY, ROUND))
            for own in (lines, [255 - line for line in lines])
        )
        return inverted > as_it_is

    def written(self, lines: Sequence[np.ndarray]) -> np.ndarray:
        """Which are no stains and no show-through: faint pencil reads better than its mirror."""
        depths = np.array([_depth_of_ink(line) for line in lines])
        darkest = np.percentile(depths, 90) if lines else 1
        is_fainter, is_written = depths < darkest / 2, np.ones(len(lines), bool)
        for group, lead in ((is_fainter, 0), (~is_fainter & (darkest < _FAINT), _LEAST_LEAD)):
            if own := [line for line, chosen in zip(lines, group, strict=True) if chosen]:
                mirrored = max(self.sureness(own, MANY, flip) for flip in MIRRORS)
                is_written[group] = self.sureness(own, MANY) > mirrored + lead
        return is_written


def _of(lines: Sequence[np.ndarray], count: int) -> list[np.ndarray]:
    pieces = []
    for line in sorted(lines, key=lambda line: -line.shape[1])[:count]:
        spare = max(0, line.shape[1] - _WIDEST * len(line)) // 2
        pieces.append(no_taller(line[:, spare : spare + _WIDEST * len(line)], 64))
    return pieces


def _depth_of_ink(line: np.ndarray) -> float:
    step = max(1, len(line) // 16)
    shades = np.sort(line[::step, ::step], axis=None)
    ink, paper, lightest = shades[[len(shades) // 100, len(shades) // 2, -1 - len(shades) // 100]]
    darker, lighter = int(paper) - int(ink), int(lightest) - int(paper)
    return max(darker, lighter) / max(1, int(lightest if lighter > darker else paper))
