"""ReLabel: training a classifier on the labels that lie under each crop."""

from common.start import set_up_task

set_up_task(__name__)
