"""Multi-attentional deepfake detection."""

from common.start import set_up_task

set_up_task(__name__)
