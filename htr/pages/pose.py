"""What sets a scan upright, and dark on light."""

from typing import NamedTuple

import numpy as np


class Pose(NamedTuple):
    turned: int = 0
    """Degrees by which the scan is turned anticlockwise."""
    negative: bool = False

    def upright(self, scan: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(np.rot90(~scan if self.negative else scan, self.turned // 90))

    def way_back(self, upright: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A point of the upright page is `point @ turn + shift` on the scan."""
        cos, sin = np.cos(np.radians(self.turned)).round(), np.sin(np.radians(self.turned)).round()
        turn = np.array([[cos, sin], [-sin, cos]])
        return turn, -((np.array(upright.shape[1::-1]) - 1) @ turn).clip(max=0)
