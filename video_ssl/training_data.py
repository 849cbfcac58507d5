"""Opening the videos that a run's options name."""

from collections.abc import Sequence

from common.logs import log
from common.results import name_sets

from .augmentation import Augmentation
from .catalogue import Catalogue
from .flow import FlowSettings
from .options import VideoConfig
from .selection import TRAINING, VALIDATION, Selection


def open_data(
    cfg: VideoConfig,
    modalities: Sequence[str],
    rgb_option: str,
    expected_flow: FlowSettings | None = None,
) -> tuple[Catalogue, dict[str, Catalogue]]:
    """The training videos and the validation sets. `rgb_option` is the flag that needs no flow."""
    assert cfg.data is not None
    selection = Selection(cfg.fold, cfg.split_files, cfg.video_root, cfg.skip_unreadable)
    videos = selection.open(cfg.data, cfg.split, TRAINING)
    unseen = {
        name: selection.open(path, cfg.val_split, VALIDATION)
        for name, path in name_sets(cfg.val_data).items()
    }
    if "flow" in modalities:
        alternative = f"pass {rgb_option} rgb"
        videos = videos.with_flow(alternative, expected_flow)
        unseen = {name: one.with_flow(alternative, videos.flow) for name, one in unseen.items()}
    if cfg.val_fraction:
        videos, unseen["unseen"] = videos.hold_out(cfg.val_fraction)
    log.info(f"Training on {videos.describe()}.")
    for one in unseen.values():
        log.info(f"Validating on {one.describe()}.")
    return videos, unseen


def augmentation_of(cfg: VideoConfig) -> Augmentation:
    return Augmentation(cfg.flip, cfg.reverse, cfg.color_jitter, cfg.grey, cfg.blur)
