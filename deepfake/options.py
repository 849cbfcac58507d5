"""The training options. Their defaults are the paper's second stage, on FaceForensics++."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from common.errors import require
from common.options import RecipeConfig, flag, has_list, require_at_least, unless

BackboneName = Literal[
    "efficientnet_b0", "efficientnet_b1", "efficientnet_b2", "efficientnet_b3", "efficientnet_b4",
    "efficientnet_b5", "efficientnet_b6", "efficientnet_b7", "xception", "tiny",
]  # fmt: skip
AgdaMode = Literal["soft", "hard", "mix", "pointwise"]
Compression = Literal["raw", "c23", "c40"]

IMAGE_SIZES = {
    **{f"efficientnet_b{n}": s for n, s in enumerate((224, 240, 260, 300, 380, 456, 528, 600))},
    "xception": 299,
    "tiny": 112,
}


@dataclass(frozen=True, kw_only=True)
class Config(RecipeConfig):
    """Train a deepfake detector. Flags override the recipe, whose values are shown here."""

    TASK = "deepfake"
    METRICS: ClassVar = {
        "loss": "min",
        **{
            f"{level}_{name}": "max" for level in ("frame", "video") for name in ("auc", "accuracy")
        },
        **{
            f"{level}_{name}": "min" for level in ("frame", "video") for name in ("eer", "log_loss")
        },
    }
    FREE_ON_RESUME = RecipeConfig.FREE_ON_RESUME | {"image_root", "split_files", "skip_unreadable"}

    lr: float = 1e-4
    """The peak learning rate."""
    epochs: int = 50
    """The run's length in epochs."""
    batch_size: int = 60
    """The global batch: samples in one step, over all ranks and micro-batches."""
    best_metric: str = "frame_auc"
    """The validation metric that picks best.pt: METRIC (the mean over sets) or SET/METRIC."""

    split: str | None = None
    """The part of --data to use: train (the default, if it has parts), val, test or all."""
    val_split: str | None = None
    """The part of --val-data to use. By default val, if it has parts."""
    split_files: Path | None = None
    """The folder of FaceForensics++'s train.json, val.json and test.json, if not in the data."""
    compression: Compression | None = None
    """FaceForensics++'s compression level. By default c23, or the only one present."""
    methods: tuple[str, ...] = ()
    """Use only these methods' fakes. By default all."""
    image_root: Path | None = None
    """The folder that the paths in a list start from. By default the list's own."""
    skip_unreadable: bool = False
    """Validate without the frames that cannot be read, instead of stopping."""
    frames_per_video: int = 50
    """How many frames of each video an epoch takes."""
    frame_stride: int = 10
    """How far apart they lie, where the video is long enough."""
    val_frames_per_video: int = 20
    """How many evenly spaced frames of each video are validated."""
    augmentation: Literal["flip", "dfdc"] = "flip"
    """dfdc adds changes of colour, noise, blur, JPEG and grey to the flip."""
    shift: float = 0.0
    """Augmentation: move the crop by up to this share of its size."""

    network: Literal["full", "backbone", "trunk"] = "full"
    """The paper's network, or one that pretrains it: the plain backbone, or its first layers."""
    backbone: BackboneName = "efficientnet_b4"
    """The convolutional network underneath."""
    pretrained: bool = True
    """Start the backbone from timm's ImageNet weights, unless --init holds all of it."""
    image_size: int | None = None
    """Crops are resized to this. By default the backbone's own: 380 for B4, 299 for Xception."""
    feature_layer: str = "b2"
    """The shallow stage whose textures are enhanced."""
    attention_layer: str = "b5"
    """The deeper stage that gives the attention maps."""
    maps: int = 4
    """The number of attention maps."""
    classes: int = 2
    """2 for real and fake. More name the method too: 5 for FaceForensics++'s four."""
    dropout: float = 0.5
    """Dropout on the global feature."""
    map_dropout: float = 0.25
    """The probability that training drops a whole attention map."""
    freeze: tuple[str, ...] = ()
    """What stays as it is: backbone, a stage such as b1, attention, texture, linear, centres."""
    sync_bn: bool = True
    """Pool BN's statistics over the GPUs."""

    class_weight: float = 1.0
    """The weight of the cross-entropy."""
    independence_weight: float = 0.5
    """The weight of the regional independence loss."""
    augmented_weight: float = 1.0
    """The weight of the cross-entropy after AGDA. With 0 there is no second pass, and no match."""
    match_weight: float = 0.1
    """The weight of the loss that keeps the other regions' features as they were before AGDA."""
    agda: AgdaMode = "soft"
    """How AGDA degrades a region: blur it, erase it, either by a coin, or blur pixel by pixel."""
    alpha: float = 0.05
    """The rate α at which the centres move, in the first epoch."""
    alpha_decay: float = 0.9
    """Multiplies α after each epoch."""
    class_margins: tuple[float, float] = (0.2, -0.8)
    """For real and fake faces. A positive margin pulls towards the centres, a negative pushes."""
    centre_margin: float = 0.8
    """The distance that the maps' centres keep from each other."""

    optimizer: Literal["adamw", "sgd"] = "adamw"
    """For sgd, also set --lr."""
    betas: tuple[float, float] = (0.9, 0.999)
    """AdamW's betas. The first is SGD's momentum."""
    weight_decay: float = 1e-6
    """The weight decay."""
    schedule: Literal["step", "cosine"] = "step"
    """How the learning rate falls."""
    halve_every: int = 5
    """The step schedule halves the rate after each so many epochs."""
    warmup_epochs: float = 0.0
    """The rate first rises from zero for this long."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 0, "class_weight", "independence_weight", "augmented_weight")
        require_at_least(self, 0, "match_weight", "centre_margin", "weight_decay", "warmup_epochs")
        require_at_least(self, 1, "frames_per_video", "frame_stride", "val_frames_per_video")
        require_at_least(self, 1, "maps", "halve_every")
        require_at_least(self, 2, "classes")
        require_at_least(self, 64, "image_size")  # or the border mask would cover a whole map
        for name in ("shift", "dropout", "map_dropout"):
            value = getattr(self, name)
            require(0 <= value < 1, f"{flag(name)} must be from 0 to below 1, not {value}.")
        for name in ("alpha", "alpha_decay"):
            require(
                0 < getattr(self, name) <= 1,
                f"{flag(name)} must be above 0 and at most 1, not {getattr(self, name)}. "
                "To keep the centres still, use --freeze centres.",
            )
        require(
            all(0 <= beta < 1 for beta in self.betas),
            f"--betas must be from 0 to below 1, not {self.betas}.",
        )

    def unused(self) -> dict[str, str]:
        of_agda = ("agda", "match_weight")
        of_attention = (*of_agda, "maps", "attention_layer", "augmented_weight", "map_dropout")
        of_centres = ("independence_weight", "alpha", "alpha_decay", "class_margins")
        return {
            **super().unused(),
            **unless(has_list(self.data, *self.val_data), "a list as --data", "image_root"),
            **unless(self.val_data, "--val-data", "val_split"),
            **unless(self.schedule == "step", "--schedule step", "halve_every"),
            **unless(self.augmented_weight, "--augmented-weight", *of_agda),
            **unless(self.network == "full", "--network full", *of_attention, *of_centres),
        }

    @property
    def input_size(self) -> int:
        return self.image_size or IMAGE_SIZES[self.backbone]
