"""The training options. Their defaults are the paper's recipe for ResNet-50 on ImageNet."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from common.errors import require
from common.options import (
    EncoderConfig,
    Rgb,
    Share,
    ShareAboveZero,
    ShareBelowOne,
    has_list,
    unless,
)

from .model import library_of


@dataclass(frozen=True, kw_only=True)
class Config(EncoderConfig):
    """Train an image classifier. Flags override the recipe, whose values are shown here."""

    TASK = "relabel"
    ENCODER = "model"
    METRICS: ClassVar = {"top1": "max", "top5": "max", "mean_class_top1": "max", "loss": "min"}
    FREE_ON_RESUME = EncoderConfig.FREE_ON_RESUME | {
        "label_maps",
        "label_file",
        "image_root",
        "skip_unreadable",
    }

    lr: float = 0.1
    epochs: int = 300
    batch_size: int = 1024
    best_metric: str = "top1"

    label_maps: Path | None = None
    """The training images' label maps: packed by prepare.py, or a folder of published .pt files."""
    targets: Literal["auto", "single", "relabel"] = "auto"
    """The folders' single labels, or ReLabel's. auto is ReLabel if there are label maps."""
    transpose_maps: bool = False
    """Read the maps as columns × rows, as the authors' code does."""
    localized: bool = True
    """Pool a crop's target under the crop. The paper's ablation also pools over the whole map."""
    multi_label: bool = True
    """Train on the pooled probabilities. The paper's ablation also takes only the largest."""
    own_label: Share = 0.0
    """The share of ReLabel's target that goes to the image's own label."""
    folds: Annotated[int, Field(ge=2)] = 3
    """The number of folds that --fold counts."""
    fold: int | None = None
    """Validate on this fold of the data, from 1, and train on the rest: to find wrong labels."""
    label_file: Path | None = None
    """`image label` rows for --val-data, or without that for --data. By default its labels.txt."""
    image_root: Path | None = None
    """The folder that the paths in a --data list start from. By default the list's own."""
    skip_unreadable: bool = False
    """Validate without the images that cannot be read, instead of stopping."""

    model: str = "resnet50"
    """A torchvision or timm classifier, or tiny. Write timm/NAME where both have the name.
    timm's hf-hub:OWNER/REPO and local-dir:FOLDER work too."""
    pretrained: bool = False
    """Start from the model's published weights, with a new last layer."""
    drop_path: ShareBelowOne = 0.0
    """Stochastic depth: the probability of skipping the last residual block. It needs timm/NAME."""
    bn_momentum: Share | None = None
    """BN's momentum, in PyTorch's sense. By default the model's own: 0.1 in a ResNet."""
    bn_eps: Annotated[float, Field(ge=1e-12)] | None = None
    """BN's epsilon. By default the model's own: 1e-5 in a ResNet."""
    sync_bn: bool = False
    """Pool BN's statistics over the GPUs."""

    image_size: PositiveInt | None = 224
    """The side of a crop, in pixels. None takes a timm model's own."""
    mean: Rgb | None = (0.485, 0.456, 0.406)
    """Subtracted from RGB values in [0, 1]. None takes a timm model's own."""
    std: Rgb | None = (0.229, 0.224, 0.225)
    """Then divides them."""
    min_area: ShareAboveZero = 0.08
    """The smallest share of an image that a training crop covers."""
    crop_fraction: Annotated[float, Field(gt=0, le=2)] = 0.875
    """The share of the short side that validation's centre crop covers."""
    crop_mode: Literal["center", "squash", "border"] | None = None
    """Validate through timm's transform, in this mode. By default as the paper does."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"] = (
        "bilinear"
    )
    """How --crop-mode resizes."""
    flip: bool = True
    """Mirror half of the training crops."""
    color_jitter: Share = 0.4
    """Change brightness, contrast and saturation by up to this share."""
    lighting: NonNegativeFloat = 0.1
    """The standard deviation of the lighting noise."""
    rand_augment: Annotated[int, Field(ge=0, le=10)] = 0
    """RandAugment's magnitude, from 1 to 10. With ReLabel it never turns, shears or shifts."""
    rand_augment_ops: PositiveInt = 2
    """RandAugment's operations for each crop."""
    erase: Share = 0.0
    """The probability that a box in a crop is filled with noise."""
    mixup: NonNegativeFloat = 0.0
    """Mixup draws its share from Beta(this, this). It takes half of CutMix's micro-batches too."""
    cutmix: Share = 0.0
    """The probability that a micro-batch is mixed by CutMix."""
    cutmix_beta: PositiveFloat = 1.0
    """CutMix draws the kept share from Beta(this, this)."""
    cutmix_off_epochs: NonNegativeFloat = 5.0
    """CutMix is off for this many epochs at the end."""
    label_smoothing: Share = 0.0
    """The share of each target that is spread over all classes."""

    optimizer: Literal["sgd", "adamw", "adamp"] = "sgd"
    """SGD and AdamP use Nesterov's momentum."""
    momentum: ShareBelowOne = 0.9
    """SGD's momentum, or Adam's first beta."""
    weight_decay: NonNegativeFloat = 1e-4
    """Weight decay, by default on all parameters."""
    schedule: Literal["cosine", "linear", "step"] = "cosine"
    """How the learning rate falls."""
    step_epochs: PositiveInt = 30
    """The step schedule divides the learning rate by 10 after every so many epochs."""
    warmup_epochs: NonNegativeFloat = 5.0
    """The learning rate first rises for this long, but for no more than half of the run."""
    warmup_lr: NonNegativeFloat = 0.0
    """The learning rate that the warm-up starts from."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.fold is None or 1 <= self.fold <= self.folds,
            f"--fold must be from 1 to --folds {self.folds}, not {self.fold}.",
        )
        require(not (self.fold and self.val_fraction), "--fold validates too. Drop --val-fraction.")

    @property
    def public_encoder(self) -> str | None:
        return self.model if library_of(self.model)[0] == "timm" else None

    @property
    def input_size(self) -> int:
        assert self.image_size  # settle has filled it in
        return self.image_size

    @property
    def validates(self) -> bool:
        return super().validates or self.fold is not None

    def unused(self) -> dict[str, str]:
        has_maps = self.label_maps and self.targets != "single"
        return {
            **super().unused(),
            **unless(has_list(self.data), "a list as --data", "image_root"),
            **unless(self.crop_mode, "--crop-mode", "interpolation"),
            **unless(self.fold, "--fold", "folds"),
            **unless(self.rand_augment, "--rand-augment", "rand_augment_ops"),
            **unless(has_maps, "ReLabel's targets", "label_maps", "transpose_maps", "own_label"),
            **unless(has_maps, "ReLabel's targets", "localized", "multi_label"),
            **unless(self.cutmix, "--cutmix", "cutmix_beta", "cutmix_off_epochs"),
            **unless(self.schedule == "step", "--schedule step", "step_epochs"),
            **unless(self.warmup_epochs, "--warmup-epochs", "warmup_lr"),
        }
