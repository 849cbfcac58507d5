"""The training options. The paper's recipes, in configs/, change few of these defaults."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from common.encoders import how_to_name, is_public
from common.errors import UserError, require, suggest
from common.options import (
    EncoderConfig,
    Share,
    ShareAboveZero,
    ShareBelowOne,
    flag,
    has_list,
    unless,
)

from . import migrations

AgdaMode = Literal["soft", "hard", "mix", "pointwise"]
Compression = Literal["raw", "c23", "c40"]

IMAGE_SIZES = {
    **{f"efficientnet_b{n}": s for n, s in enumerate((224, 240, 260, 300, 380, 456, 528, 600))},
    "xception": 299,
    "tiny": 112,
}
BEST_USE = {
    "timm/vit_base_patch16_clip_quickgelu_224.openai": {
        "feature_layer": "blocks.7",
        "attention_layer": "blocks.8",
        "image_size": 144,
    },
}
"""The defaults for encoders whose layers we have compared, on DFDC's validation part."""


@dataclass(frozen=True, kw_only=True)
class Config(EncoderConfig):
    """Train a deepfake detector. Flags override the recipe, whose values are shown here."""

    TASK = "deepfake"
    METRICS: ClassVar = {
        "loss": "min",
        **dict.fromkeys(("frame_auc", "frame_ap", "frame_accuracy"), "max"),
        **dict.fromkeys(("video_auc", "video_ap", "video_accuracy"), "max"),
        **dict.fromkeys(("frame_eer", "frame_log_loss", "video_eer", "video_log_loss"), "min"),
    }
    CORRECTED_RECIPES = migrations.CORRECTED_RECIPES
    FORMERLY = migrations.FORMERLY
    FREE_ON_RESUME = EncoderConfig.FREE_ON_RESUME.union(
        ("more_data", "image_root", "split_files", "skip_unreadable")
    )

    lr: float = 1e-4
    epochs: int = 50
    batch_size: int = 60
    best_metric: str = "frame_auc"

    more_data: tuple[Path, ...] = ()
    """Further training sets. Each weighs as much as --data, whatever its size."""
    real_label: NonNegativeInt | None = None
    """Where labels are numbers: the one that stands for real."""
    split: str | None = None
    """The split of --data to use: train (the default, if it has splits), val, test or all."""
    val_split: str | None = None
    """The split of --val-data to use, or one for each set, as in val,test. By default val."""
    split_files: Path | None = None
    """The folder of FaceForensics++'s train.json, val.json and test.json, if not in the data."""
    compression: Compression | None = None
    """FaceForensics++'s compression level. By default c23, or the only one present."""
    methods: tuple[str, ...] = ()
    """Use only these methods' fakes. By default all."""
    self_blend: bool = False
    """Make a fake from each real crop while loading. Real videos alone are then enough."""
    real_only: bool = False
    """With --self-blend, train on none of the data's fakes. Validation still uses them."""
    image_root: Path | None = None
    """The folder that the paths in a list start from. By default the list's own."""
    skip_unreadable: bool = False
    """Validate without the frames that cannot be read, instead of stopping."""
    frames_per_video: PositiveInt = 50
    """How many frames of each video an epoch takes."""
    frame_stride: PositiveInt = 10
    """How far apart they lie, where the video is long enough."""
    val_frames_per_video: PositiveInt = 20
    """How many evenly spaced frames of each video are validated."""
    val_frame_stride: PositiveInt | None = None
    """Validate frames this far apart from the start instead. The authors' is 5."""
    centre_crop: bool = False
    """Cut --image-size out of each crop's centre, as the authors do, instead of resizing it."""
    augmentation: Literal["flip", "colour", "dfdc"] = "flip"
    """colour adds changes of colour to the flip; dfdc also noise, blur, JPEG and grey."""
    shift: ShareBelowOne = 0.0
    """Augmentation: move the crop by up to this share of its size."""
    zoom: ShareBelowOne = 0.0
    """Augmentation: frame the face more tightly or more widely, by up to this share."""
    degrade: Share = 0.0
    """Augmentation: the probability of shrinking a crop, and that of saving it as a JPEG."""

    network: Literal["full", "backbone", "trunk"] = "full"
    """The paper's network, or one that pretrains it: the plain backbone, or its first layers."""
    backbone: str = "efficientnet_b4"
    """efficientnet_b0 to efficientnet_b7, xception or tiny; or a public encoder: timm/NAME,
    hf-hub:OWNER/REPO or local-dir:FOLDER."""
    pretrained: bool = True
    """Start the backbone from its published weights, unless --init holds all of it."""
    backbone_bn_momentum: ShareAboveZero | None = None
    """The momentum of the backbone's BN. By default torch's 0.1; the paper's B4 has 0.01."""
    image_size: Annotated[int, Field(ge=64)] | None = None
    """Crops are resized to this. By default the backbone's own: 380 for B4, 299 for Xception."""
    feature_layer: str = "b2"
    """The shallow stage whose textures are enhanced. A public encoder's default is auto."""
    attention_layer: str = "b5"
    """The deeper stage that gives the attention maps. A public encoder's default is auto."""
    last_layer: str = "final"
    """A public encoder ends here, in the global feature. auto is the attention layer."""
    width: PositiveInt | None = None
    """The channels of the attention block and of each texture group. By default their layers'."""
    texture_window: NonNegativeInt = 3
    """Where an encoder's two layers have one size: the odd side of the local mean that the
    textures lose. 0 takes none away."""
    maps: PositiveInt = 4
    """The number of attention maps."""
    classes: Annotated[int, Field(ge=2)] = 2
    """2 for real and fake. More name the method too: 5 for FaceForensics++'s four."""
    hidden_size: PositiveInt = 256
    """The width of the full network's linear layers."""
    dropout: ShareBelowOne = 0.5
    """Dropout on the global feature."""
    trunk_dropout: ShareBelowOne = 0.0
    """Dropout before the trunk's classifier."""
    map_dropout: ShareBelowOne = 0.25
    """The probability that training drops a whole attention map."""
    freeze: tuple[str, ...] = ()
    """What stays as it is: backbone, a stage such as b1, attention, texture, linear, centres."""
    sync_bn: bool = True
    """Pool BN's statistics over the GPUs."""

    class_weight: NonNegativeFloat = 1.0
    """The weight of the cross-entropy."""
    independence_weight: NonNegativeFloat = 0.5
    """The weight of the regional independence loss."""
    augmented_weight: NonNegativeFloat = 1.0
    """The weight of the cross-entropy after AGDA. With 0 there is no second pass, and no match."""
    match_weight: NonNegativeFloat = 0.1
    """The weight of the loss that keeps the other regions' features as they were before AGDA."""
    agda: AgdaMode = "soft"
    """How AGDA degrades a region: blur it, erase it, either by a coin, or blur pixel by pixel."""
    agda_threshold: tuple[float, float] = (0.4, 0.6)
    """The range of the share of a map's peak at which its region begins."""
    agda_steepness: tuple[float, float] = (3.0, 5.0)
    """The range of how sharply the soft mode's region ends."""
    agda_resize: ShareAboveZero = 0.5
    """The soft mode blurs a copy of the image at this share of its size."""
    agda_taps: PositiveInt = 11
    """The side of the blur's window, which is odd."""
    agda_sigma: Annotated[float, Field(ge=0.01)] = 7.0
    """The blur's standard deviation, or in the pointwise mode its greatest variance."""
    agda_dilation: PositiveInt = 2
    """The step between the pointwise window's taps."""
    agda_noise: NonNegativeFloat = 0.1
    """The standard deviation of the noise that the soft mode adds."""
    alpha: Share = 0.05
    """The rate α at which the centres move, in the first epoch."""
    alpha_decay: ShareAboveZero = 0.9
    """Multiplies α after each epoch."""
    class_margins: tuple[float, float] = (0.2, -0.8)
    """For real and fake faces. A positive margin pulls towards the centres, a negative pushes."""
    centre_margin: NonNegativeFloat = 0.8
    """The distance that the maps' centres keep from each other."""

    optimizer: Literal["adamw", "sgd"] = "adamw"
    """For sgd, also set --lr."""
    betas: tuple[ShareBelowOne, ShareBelowOne] = (0.9, 0.999)
    """AdamW's betas. The first is SGD's momentum."""
    weight_decay: NonNegativeFloat = 1e-6
    """The weight decay."""
    schedule: Literal["step", "cosine"] = "step"
    """How the learning rate falls."""
    halve_every: PositiveInt = 5
    """The step schedule halves the learning rate after every so many epochs."""
    warmup_epochs: NonNegativeFloat = 0.0
    """The learning rate first rises from zero for this long."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.backbone in IMAGE_SIZES or is_public(self.backbone)):
            raise UserError(
                f"--backbone: there is no {self.backbone}.{suggest(self.backbone, IMAGE_SIZES)} "
                f"Choose from {', '.join(IMAGE_SIZES)}. {how_to_name(self.backbone)}"
            )
        require(self.self_blend or not self.real_only, "--real-only needs --self-blend.")
        require(
            self.classes == 2 or not self.self_blend,
            "--self-blend makes fakes of no method. Use --classes 2.",
        )
        require(self.classes == 2 or not self.more_data, "--more-data needs --classes 2.")
        require(
            self.texture_window != 1 and (self.texture_window % 2 or not self.texture_window),
            f"--texture-window must be 0, or odd and at least 3, not {self.texture_window}.",
        )
        self._check_agda()
        require(self.alpha, "--alpha cannot be 0. To keep the centres still, use --freeze centres.")

    def _check_agda(self) -> None:
        # A public encoder's size is checked once it has been filled in.
        size = self.image_size or IMAGE_SIZES.get(self.backbone, 10**6)
        room = min(int(size * self.agda_resize), size / self.agda_dilation)
        require(
            self.agda_taps % 2 and self.agda_taps // 2 < room,
            f"--agda-taps must be odd, such as 11, and fit the image at --agda-resize "
            f"{self.agda_resize}, not {self.agda_taps}.",
        )
        for name, most in (("agda_threshold", 1), ("agda_steepness", 100)):
            low, high = getattr(self, name)
            require(
                0 < low <= high <= most,
                f"{flag(name)} is a rising range above 0 and up to {most}, not {low} {high}.",
            )

    def implied_defaults(self) -> dict[str, Any]:
        layers = ("feature_layer", "attention_layer") if is_public(self.backbone) else ()
        return dict.fromkeys(layers, "auto") | BEST_USE.get(self.backbone, {})

    @property
    def training_sets(self) -> tuple[Path, ...]:
        return (*super().training_sets, *self.more_data)

    @property
    def starts_trained(self) -> bool:
        return bool(self.init or (self.pretrained and self.backbone != "tiny"))

    def unused(self) -> dict[str, str]:
        of_agda = ("match_weight", *(f.name for f in fields(self) if f.name.startswith("agda")))
        of_attention = (*of_agda, "maps", "attention_layer", "augmented_weight", "map_dropout")
        of_attention += ("hidden_size", "texture_window")
        of_centres = ("independence_weight", "alpha", "alpha_decay", "class_margins")
        of_encoder = ("mean", "std", "last_layer", "texture_window")
        paths = (*self.training_sets, *self.val_data)
        return {
            **super().unused(),
            **unless(has_list(*paths), "a list as --data", "image_root"),
            **unless(is_public(self.backbone), "a public encoder", *of_encoder),
            **unless(self.network != "backbone", "--network full or trunk", "width"),
            **unless(self.val_data, "--val-data", "val_split"),
            **unless(self.schedule == "step", "--schedule step", "halve_every"),
            **unless(self.augmented_weight, "--augmented-weight", *of_agda),
            **unless(self.network == "full", "--network full", *of_attention, *of_centres),
            **unless(self.network == "trunk", "--network trunk", "trunk_dropout"),
            **unless(self.network != "trunk", "--network full or backbone", "dropout"),
        }

    @property
    def input_size(self) -> int:
        return self.image_size or IMAGE_SIZES[self.backbone]
