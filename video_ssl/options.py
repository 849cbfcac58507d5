"""The options of pretraining and of fine-tuning. configs/ucf101.py is the paper's recipe."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from common.errors import require
from common.options import (
    RecipeConfig,
    Share,
    ShareAboveZero,
    ShareBelowOne,
    flag,
    has_list,
    unless,
)

from . import migrations

Mode = Literal["rgb", "flow", "average", "mixed", "independent", "guided"]
Modality = str
"""rgb, flow, difference, or another name in VIEWS of views.py."""
S3dForm = Literal["auto", "authors", "torchvision"]
BackboneName = Literal["r2plus1d_18", "s3d", "tiny"]
Pooling = Literal["average", "max"]
Split = Literal["train", "val", "test", "all"]
FlowMethod = Literal["dis", "tvl1"]


@dataclass(frozen=True, kw_only=True)
class VideoConfig(RecipeConfig):
    """What pretraining and fine-tuning share."""

    FREE_ON_RESUME = RecipeConfig.FREE_ON_RESUME | {
        "split_files",
        "video_root",
        "skip_unreadable",
        "cache_megabytes",
    }
    FORMERLY = migrations.FORMERLY
    CORRECTED_RECIPES = migrations.CORRECTED_RECIPES

    split: Split | None = None
    """The split of --data to train on. By default train, if it has splits."""
    val_split: Split | None = None
    """The split of --val-data to validate on. By default val, or else test, if it has splits."""
    fold: PositiveInt = 1
    """Which of UCF101's or HMDB51's three splits."""
    split_files: Path | None = None
    """The folder of the data set's split files, if they are not in the data's."""
    find_lists: bool = True
    """Use UCF101's split files if they lie beside the folder of its videos."""
    video_root: Path | None = None
    """The folder of a list's videos. By default the list's own, or the one above."""
    skip_unreadable: bool = False
    """Leave out listed videos that are missing, and validation videos that are broken."""
    cache_megabytes: NonNegativeInt = 0
    """Each loader process keeps up to this much of the training videos in memory, decoded."""
    val_clips: Annotated[int, Field(ge=2)] = 2
    """Clips of each video in validation."""

    flip: Share = 0.5
    """The probability that a clip is mirrored."""
    reverse: Share = 0.0
    """The probability that a clip runs backwards."""
    color_jitter: Share = 0.8
    """The probability of a change in brightness, contrast, saturation and hue."""
    grey: Share = 0.2
    """The probability that a clip turns grey."""
    blur: Share = 0.5
    """The probability that a clip is blurred."""

    momentum: NonNegativeFloat = 0.9
    """SGD's momentum."""
    weight_decay: NonNegativeFloat = 1e-4
    """The weight decay."""
    warmup_epochs: NonNegativeFloat = 10
    """The learning rate rises for this long, and at most for half the run."""
    sync_bn: bool = True
    """Share BN's statistics between GPUs."""

    def unused(self) -> dict[str, str]:
        return {
            **super().unused(),
            **unless(has_list(self.data, *self.val_data), "a list as --data", "video_root"),
            **unless(self.val_data, "--val-data", "val_split"),
        }


@dataclass(frozen=True, kw_only=True)
class Config(VideoConfig):
    """Pretrain with GOCA. Flags override the recipe, and the recipe the paper's defaults."""

    TASK = "video_ssl"
    OWN_DATA_RECIPE = "small"
    METRICS: ClassVar = {
        "loss": "min",
        **dict.fromkeys(("retrieval", "self_retrieval", "effective_rank", "nmi"), "max"),
        **dict.fromkeys(("recall_at_1", "recall_at_5"), "max"),
        **{f"{view}_recall_at_1": "max" for view in ("flow", "difference", "both")},
    }
    # The assignment sees one micro-batch, so accumulating would change the method.
    LESS_MEMORY = (
        "start a new run with a lower --batch-size, and a --queue-length to make up for it."
    )
    STARTING_FILES = (*RecipeConfig.STARTING_FILES, "prototype_file")

    lr: float | None = None  # type: ignore[assignment]
    """The peak learning rate. By default 0.15 times the root of the batch size."""
    epochs: int = 500
    batch_size: int = 640
    """The global batch: videos in one step, over all ranks and micro-batches."""
    best_metric: str = "retrieval"
    """What picks best.pt. retrieval is recall_at_1, or self_retrieval without labels."""
    gallery_size: PositiveInt = 10_000
    """Validation searches at most this many training videos."""

    mode: Mode = "guided"
    """What is assigned to the prototypes. guided is GOCA; flow is the second view alone."""
    second_view: Modality = "flow"
    """flow, which prepare.py stores; difference, which needs no preparing; or yours in views.py."""
    backbone: BackboneName = "r2plus1d_18"
    """The network of each modality."""
    s3d_form: S3dForm = "auto"
    """Whose BN epsilon and first weights S3D has. auto is that of --init, or else the authors'."""
    pooling: Pooling = "average"
    """How the last maps become features."""
    pooling_grid: PositiveInt = 2
    """The maps are pooled to a square of this side."""
    statistics: Literal["imagenet", "kinetics"] = "imagenet"
    """RGB's mean and standard deviation. torchvision's video weights need kinetics."""
    shared_head: bool = True
    """One projection head for both modalities."""
    hidden_size: PositiveInt = 2048
    """The width of the projection head."""
    embedding_size: Annotated[int, Field(ge=2)] = 128
    """The length of an embedding, and of a prototype."""

    prototypes: Annotated[int, Field(ge=2)] = 1000
    """The number of prototypes."""
    prototype_file: Path | None = None
    """A .npy file of prototypes. By default they are spread over the sphere at the start."""
    learn_prototypes: bool = False
    """Train the prototypes."""
    frozen_prototype_epochs: NonNegativeInt = 1
    """Learned prototypes stay as they are for this many epochs."""
    spread_weight: NonNegativeFloat = 0.0
    """The weight of the term that keeps learned prototypes apart."""

    temperature: Annotated[float, Field(ge=1e-6)] = 0.1
    """The temperature of the predictions."""
    loss_scale: Annotated[float, Field(ge=1e-6)] = 1.0
    """Multiplies the swapped prediction's loss. The authors' script halves it."""
    epsilon: Annotated[float, Field(ge=1e-6)] = 0.02
    """The weight of an assignment's entropy. Lower is sharper."""
    prior_epsilon: NonNegativeFloat = 0.03
    """The weight of the other modality's assignment."""
    sinkhorn_iterations: PositiveInt = 3
    """Rounds of scaling the prototypes' and the samples' totals."""
    cycles: PositiveInt = 1
    """Rounds in which the modalities guide each other."""
    guidance_epoch: NonNegativeInt = 0
    """The modalities are assigned independently for this many epochs."""
    released_sign: bool = False
    """Subtract the prior, as the authors' code does. It pushes the modalities apart."""
    queue_length: NonNegativeInt = 0
    """Earlier videos that join the assignment; rounded down to a multiple of the batch."""
    queue_epoch: NonNegativeInt = 0
    """The queue starts to fill after this many epochs."""

    long_clips: PositiveInt = 2
    """Clips of a video that are assigned."""
    long_frames: int = 32
    """Frames in a long clip, and in evaluation."""
    short_clips: NonNegativeInt = 4
    """Further clips, which only predict."""
    short_frames: int = 16
    """Frames in a short clip."""
    stride: PositiveInt = 2
    """A clip takes one frame of so many."""
    clip_gap: NonNegativeInt = 0
    """Keep the starts of a video's clips this many frames apart, or as far as it has room."""
    separate_crops: bool = False
    """The two views each draw their own crop and flip. They still share their times."""
    crop_size: int = 112
    """The side of a clip, in pixels."""
    short_side: tuple[int, int] = (128, 160)
    """The range of a frame's short side before cropping."""
    eval_short_side: int | None = None
    """A frame's short side in evaluation. By default the first of --short-side."""

    warmup_lr: NonNegativeFloat = 0.3
    """The learning rate at the start, if the peak is higher."""
    final_lr: NonNegativeFloat = 0.0006
    """The learning rate at the end."""
    optimizer: Literal["larc", "sgd", "adamw"] = "larc"
    """The paper's is SGD with LARC. The others need their own --lr and --warmup-lr."""
    trust: Annotated[float, Field(ge=1e-6)] = 0.001
    """LARC's trust coefficient."""

    def __post_init__(self) -> None:
        super().__post_init__()
        frames, side = (8, 32) if self.backbone == "s3d" else (2, 16)
        limits = {"long_frames": frames, "short_frames": frames, "crop_size": side}
        for name, least in (limits | {"eval_short_side": self.crop_size}).items():
            value = getattr(self, name)
            require(
                value is None or value >= least,
                f"{flag(name)} must be at least {least}, not {value}.",
            )
        require(
            self.second_view != "rgb", "--second-view is beside RGB. For RGB alone: --mode rgb."
        )
        metric = self.best_metric.rpartition("/")[2]
        require(
            metric.partition("_")[0] not in {"flow", "difference"} - set(self.modalities[1:]),
            f"--best-metric {metric} is of a second view that this run lacks. Use recall_at_1.",
        )
        require(
            self.long_clips + self.short_clips >= 2,
            "One clip has no other to predict it. Raise --long-clips or --short-clips.",
        )
        require(
            self.crop_size <= self.short_side[0] <= self.short_side[1],
            f"--short-side {self.short_side[0]} {self.short_side[1]} must be a rising range "
            f"that starts at --crop-size {self.crop_size} or more.",
        )
        require(
            not 0 < self.queue_length < self.batch_size,
            f"--queue-length {self.queue_length} rounds down to no queue. "
            f"Give 0, or at least the batch size, {self.batch_size}.",
        )

    def unused(self) -> dict[str, str]:
        of_guidance = ("prior_epsilon", "cycles", "guidance_epoch", "released_sign")
        of_learning = ("spread_weight", "frozen_prototype_epochs")
        return {
            **super().unused(),
            **unless(self.mode == "guided", "--mode guided", *of_guidance),
            **unless(self.learn_prototypes, "--learn-prototypes", *of_learning),
            **unless(
                self.mode != "rgb", "a --mode with two views", "separate_crops", "second_view"
            ),
            **unless(self.backbone == "s3d", "--backbone s3d", "s3d_form"),
            **unless(self.queue_length, "--queue-length", "queue_epoch"),
            **unless(self.short_clips, "--short-clips", "short_frames"),
            **unless(self.optimizer == "larc", "--optimizer larc", "trust"),
        }

    def left_open(self) -> set[str]:
        return {"s3d_form"} if (self.backbone, self.s3d_form) == ("s3d", "auto") else set()

    @property
    def modalities(self) -> tuple[str, ...]:
        both = ("rgb", self.second_view)
        return {"rgb": both[:1], "flow": both[1:]}.get(self.mode, both)

    @property
    def peak_lr(self) -> float:
        return 0.15 * math.sqrt(self.batch_size) if self.lr is None else self.lr


@dataclass(frozen=True, kw_only=True)
class FinetuneConfig(VideoConfig):
    """Train a backbone as a classifier. Network and clips are those of --init or --scratch."""

    TASK = "video_ssl_finetune"
    DEFAULT_RECIPE = "configs/finetune.py"
    METRICS: ClassVar = {"loss": "min", "top1": "max", "top5": "max"}

    init: Path | None = None
    """A checkpoint of train.py; or torchvision's r2plus1d_18 or s3d, by that name or as a file."""
    scratch: Path | None = None
    """Start from random weights instead. Name a recipe of train.py, for the network and clips."""
    label_fraction: ShareAboveZero = 1.0
    """Train on this share of each class's videos. --seed picks them."""
    modality: Modality | None = None
    """The view whose backbone is fine-tuned. By default RGB's, if the checkpoint has it."""
    optimizer: Literal["sgd", "adamw"] = "sgd"
    """For adamw, also lower --lr."""
    backbone_lr_scale: NonNegativeFloat = 0.1
    """The backbone's learning rate, as a share of --lr. With --scratch it gets all of --lr."""
    dropout: ShareBelowOne = 0.5
    """Dropout before the classifier."""
    best_metric: str = "top1"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not (self.init and self.scratch), "Use either --init or --scratch.")

    def unused(self) -> dict[str, str]:
        return super().unused() | unless(not self.scratch, "--init", "backbone_lr_scale")
