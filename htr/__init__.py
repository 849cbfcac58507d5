"""OrigamiNet: handwritten pages and lines to text."""

from common.start import set_up_task

set_up_task(__name__)
