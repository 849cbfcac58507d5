"""The training options. Their defaults are CurricularFace's recipe for MS1MV2."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt

from common.encoders import how_to_name, is_public
from common.errors import UserError, require, suggest
from common.options import (
    EncoderConfig,
    Rgb,
    Share,
    ShareAboveZero,
    ShareBelowOne,
    has_list,
    unless,
)

Colors = Literal["rgb", "bgr"]
BACKBONES = (
    *(f"{family}_{depth}" for family in ("ir", "ir_se", "resnet") for depth in (50, 101, 152)),
    *(f"iresnet_{depth}" for depth in (18, 34, 50, 100, 200)),
    *(f"adaface_ir_{depth}" for depth in (18, 50, 101)),
    "mobilefacenet",
    "tiny",
)


@dataclass(frozen=True, kw_only=True)
class Config(EncoderConfig):
    """Train a face recognition model. Flags override the recipe, whose values are shown here."""

    TASK = "face"
    METRICS: ClassVar = {
        "accuracy": "max",
        "auc": "max",
        "loss": "min",
        **{f"tar_at_far_1e-{digits}": "max" for digits in range(1, 7)},
    }
    FREE_ON_RESUME = EncoderConfig.FREE_ON_RESUME | {"image_root", "sharded", "skip_unreadable"}
    LESS_MEMORY = "raise --accumulate. With very many people, start anew with --sample-rate 0.1."
    STARTING_FILES = ("init", "init_head")
    OF_ENCODER = ("mean", "std")

    lr: float = 0.1
    epochs: int = 24
    batch_size: int = 512
    best_metric: str = "accuracy"

    image_root: Path | None = None
    """The folder that the paths in a --data list start from. By default the list's own."""
    skip_unreadable: bool = False
    """Validate without the images that cannot be read, instead of stopping."""
    shift: NonNegativeFloat = 0.0
    """Augmentation: move and zoom by up to this share of the crop, and turn as many radians."""
    lighting: NonNegativeFloat = 0.0
    """Augmentation: change contrast and brightness by up to this share."""
    degrade: Share | None = None
    """The probability of each of AdaFace's three augmentations; by default 0.2 for adaface."""

    backbone: str = "ir_101"
    """ir_N, ir_se_N, resnet_N, iresnet_N, adaface_ir_N, mobilefacenet or tiny; or a public encoder:
    timm/NAME, hf-hub:OWNER/REPO or local-dir:FOLDER.
    auto takes it from --init, with the embedding's size; from our files, also --mean and --std."""
    pretrained: bool = False
    """Start a public encoder from its published weights."""
    drop_path: ShareBelowOne = 0.0
    """Stochastic depth in a public encoder: the probability that its last block is skipped."""
    init_colors: Colors | None = None
    """The colour order that another's --init was trained on. By default its publisher's."""
    freeze: tuple[str, ...] = ()
    """What stays as it is: layers by name, such as stem or body.0; norms; or the whole backbone."""
    embedding_size: PositiveInt = 512
    """The length of an embedding."""
    mean: Rgb | None = (0.5, 0.5, 0.5)
    """Subtracted from RGB values in [0, 1]. None takes a public encoder's own."""
    std: Rgb | None = (0.5, 0.5, 0.5)
    """Then divides them."""
    sync_bn: bool = False
    """Pool BN's statistics over the GPUs."""

    head: str = "curricularface"
    """curricularface, arcface, cosface, adaface, mv_arc, magface, or your own in heads.py."""
    margin: NonNegativeFloat | None = None
    """The margin m. By default the head's own: 0.5; cosface 0.35, adaface 0.4, magface 0.45."""
    scale: Annotated[float, Field(ge=1)] = 64.0
    """The scale s, from cosines to logits."""
    easy_margin: bool = False
    """For arcface: apply the margin only where the true class's cosine is positive."""
    fixed_t: Share | None = None
    """Hold curricularface's t at this value, as the paper's ablation does; or set mv_arc's."""
    sub_centres: PositiveInt = 1
    """Centres for each person, of which the nearest counts. Try 3 if some labels are wrong."""
    focal_gamma: NonNegativeFloat = 0.0
    """Focal loss's exponent, usually 2. With 0 the loss is cross-entropy."""
    sharded: bool = True
    """Split the classes over the ranks. With --no-sharded, each rank holds them all."""
    sample_rate: ShareAboveZero = 1.0
    """Partial FC: the share of the classes that a step uses."""
    init_head: Path | None = None
    """Start the class centres and t from this file, ours or the authors'."""

    optimizer: Literal["sgd", "adamw"] = "sgd"
    """For adamw, also set --lr and --weight-decay, such as 0.001 and 0.1."""
    momentum: NonNegativeFloat = 0.9
    """SGD's momentum, or AdamW's first beta."""
    weight_decay: NonNegativeFloat = 5e-4
    """Weight decay, on everything but BN."""
    schedule: Literal["step", "cosine", "linear"] = "step"
    """How the learning rate falls."""
    milestones: tuple[NonNegativeFloat, ...] = (10, 18, 22)
    """The step schedule divides the learning rate by 10 after each of these numbers of epochs."""
    warmup_epochs: NonNegativeFloat = 0.0
    """The learning rate first rises from zero for this long."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.backbone in (*BACKBONES, "auto") or is_public(self.backbone)):
            raise UserError(
                f"--backbone: there is no {self.backbone}.{suggest(self.backbone, BACKBONES)} "
                f"Choose from {', '.join(BACKBONES)}. {how_to_name(self.backbone)}"
            )
        require(
            is_public(self.backbone) or not self.pretrained,
            f"--pretrained is for timm backbones. Give weights for {self.backbone} as --init.",
        )
        require(
            not self.drop_path or is_public(self.backbone) or self.backbone == "auto",
            f"--drop-path is for timm backbones. Drop it for {self.backbone}.",
        )
        require(self.optimizer == "sgd" or self.momentum < 1, "AdamW needs a --momentum below 1.")
        require(
            self.sharded or self.sample_rate == 1,
            "--sample-rate needs the sharded head. Drop --no-sharded, or the sampling.",
        )
        require(
            self.head == "arcface" or not self.easy_margin,
            "--easy-margin belongs to ArcFace. Add --head arcface, or drop it.",
        )

    def scaled_to(self, input_range: tuple[float, float] | None) -> Self:
        """With the mean and deviation that turn black and white into these two values."""
        if input_range is None:
            return self
        black, white = input_range
        require(black < white, "--input-range gives black and then white, such as -1 1.")
        std = 1 / (white - black)
        return replace(self, mean=(-black * std,) * 3, std=(std,) * 3)

    @property
    def degrade_chance(self) -> float:
        usual = 0.2 if self.head == "adaface" else 0.0
        return usual if self.degrade is None else self.degrade

    def left_open(self) -> set[str]:
        of_init = {"backbone", "embedding_size", "mean", "std"}
        return super().left_open() | (of_init if self.backbone == "auto" else set())

    def unused(self) -> dict[str, str]:
        return {
            **super().unused(),
            **unless(has_list(self.data), "a list as --data", "image_root"),
            **unless(self.schedule == "step", "--schedule step", "milestones"),
            **unless(self.init, "--init", "init_colors"),
            **unless(self.backbone != "auto", "a named --backbone", "embedding_size"),
        }
