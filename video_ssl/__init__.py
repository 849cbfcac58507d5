"""GOCA: self-supervised video learning."""

from common.start import set_up_task

set_up_task(__name__)
