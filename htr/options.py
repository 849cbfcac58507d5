"""The scripts' options. Training's defaults are OrigamiNet's recipe for IAM's pages."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from common.config import read_recipe
from common.errors import require
from common.options import RecipeConfig, ShareBelowOne, flag, has_list, unless

from . import migrations
from .formats.transcripts import Spelling
from .network.layout import AnyLayout, Layout, ResidualLayout, Resize

_Stretch = tuple[NonNegativeInt, PositiveInt, PositiveInt]
_GATED = ("stem_channels", "channels", "multiplier", "pool", "narrow")
_RESIDUAL = ("stages", "context_channels", "context_layers")
SHAPING = ("encoder", "height", "colour", "layers", "unfold", *_GATED, *_RESIDUAL)
"""The options that weights depend on."""
_INPUT = ("width", "pad_multiple", "stretch_contrast", "normalization")
_PAGES = ("join_rows", "line_height", "page_lines")
_TRAINING = ("optimizer", "lr", "clip_norm", "average_decay", "dropout", "warp", "distort")
_OF_INIT = SHAPING + _INPUT + _PAGES + _TRAINING


@dataclass(frozen=True, kw_only=True)
class Config(RecipeConfig):
    """Train a page or line reader. Flags override the recipe, whose values are shown here."""

    TASK = "htr"
    METRICS: ClassVar = {
        **dict.fromkeys(("ned", "cer", "wer", "loss"), "min"),
        **dict.fromkeys(("exact", "bleu"), "max"),
    }
    FORMERLY = migrations.FORMERLY
    PRIVATE = (*RecipeConfig.PRIVATE, "val_folders")
    CORRECTED_RECIPES = migrations.CORRECTED_RECIPES
    FREE_ON_RESUME = RecipeConfig.FREE_ON_RESUME | {
        "image_root",
        "skip_unreadable",
        "init_alphabet",
    }

    lr: float = 0.01
    steps: int | None = 300_000
    batch_size: int = 8
    validate_every: int | None = 500
    """Steps between validations. With None, one epoch."""
    checkpoint_every: int | None = 500
    """Steps between checkpoints. With None, one epoch."""
    best_metric: str = "ned"

    image_root: Path | None = None
    """The folder that the paths in a list start from. By default the list's own."""
    val_folders: tuple[str, ...] = ()
    """Validate on the lines from these folders, such as a writer's: of --data, or of its export."""
    cut: Literal["auto", "even", "outline"] = "auto"
    """How predict.py cuts lines for this model. auto is what prepare.py did, or else outline."""
    skip_unreadable: bool = False
    """Go on without unusable transcripts and validation images, instead of stopping."""
    skip_too_long: bool = False
    """Leave out the transcripts that lack room, instead of widening their lines or stopping."""
    keep_line_breaks: bool = False
    """Make a line break a character of its own, instead of a space."""
    normalization: Literal["NFC", "NFD", "NFKD"] = "NFC"
    """NFD makes each accent a character of its own. NFKD also splits ligatures and the like."""
    delete_characters: str = ""
    """Take these characters out of every transcript, in training and in scoring."""
    direction: Literal["auto", "ltr", "rtl"] = "auto"
    """How a line runs that mixes both kinds of letters. auto follows most training letters."""
    keep_alphabet: bool = True
    """With --init, also keep the old alphabet's characters that the new transcripts lack."""
    network_of_init: bool = False
    """Take network, input, optimizer and a quarter of the rate from --init, unless you set them."""
    init_alphabet: Path | None = None
    """For --init with the authors' weights: their training list, or a file of their characters."""

    height: PositiveInt = 750
    """Images are scaled to this height. With --join-rows, it is that of a line."""
    width: PositiveInt = 750
    """A wider image is then squeezed to this width, and a narrower one padded."""
    pad_multiple: PositiveInt | None = None
    """For lines: pad only to a multiple of this, and batch lines of one width together."""
    colour: bool = False
    """Read images as RGB instead of grey."""
    stretch_contrast: bool = False
    """Make each image's paper white and its ink black."""
    warp: NonNegativeFloat = 125.0
    """Augmentation: move the image's corners by up to this many pixels."""
    shear: NonNegativeFloat = 0.0
    """Augmentation: slant the writing by up to this share of the image's height."""
    distort: NonNegativeFloat = 0.0
    """Augmentation: imitate other hands, in size, slant, wobble and stroke. 1 is strong."""
    blur: NonNegativeFloat = 0.0
    """Augmentation: blur half of the images, with a Gaussian σ of up to this many pixels."""
    erase: ShareBelowOne = 0.0
    """Augmentation: white out small boxes, over up to this share of the image."""

    join_rows: bool = False
    """Read pages of any height: a line model reads each row, and the rows are joined end to end."""
    writing_size: Annotated[float, Field(ge=1)] | None = None
    """With it, scans are scaled until their writing is this high. By default as in the lines."""
    page_lines: NonNegativeInt = 0
    """Train a page model on lines too, by composing pages of up to this many."""
    grow_every: PositiveInt = 800
    """Those pages begin with one line, and gain one in this many steps."""
    line_height: PositiveInt = 32
    """With --unfold: the height of a composed page's lines, and of the residual encoder's rows."""

    encoder: Literal["gated", "residual"] = "gated"
    """The paper's gate blocks, or a plain residual network, which learns faster."""
    stages: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (24, 64, 96)
    """Residual: each stage's width. A stage halves the height, and the first two also the width."""
    context_channels: Annotated[int, Field(ge=2)] = 192
    """Residual: the width of the layers that then look along the line."""
    context_layers: NonNegativeInt = 3
    """Residual: their number."""
    dropout: ShareBelowOne = 0.1
    """Residual: the share of their channels that each of them drops."""

    stem_channels: Annotated[int, Field(ge=2)] = 33
    """The stem's width."""
    layers: PositiveInt = 12
    """The number of gate blocks; or of the residual blocks that --unfold adds."""
    channels: tuple[tuple[int, int], ...] = ((0, 128), (2, 256), (4, 512), (11, 256))
    """Pairs of a layer, counted from 0, and the width that it changes to."""
    multiplier: float = 1.0
    """Scales those widths."""
    pool: tuple[int, ...] = (0, 2, 4)
    """The layers that halve the map's height and width."""
    narrow: tuple[int, ...] = (6, 8)
    """The layers that halve its width only."""
    unfold: tuple[_Stretch, ...] = ((10, 450, 15), (11, 1100, 8))
    """Triples of a layer and the height and width it stretches to. With none, lines are read."""

    freeze: tuple[str, ...] = ()
    """Layers to keep fixed, with their BN statistics: such as body.0, or norms for every BN."""
    optimizer: Literal["adam", "adamw", "sgd", "muon"] = "adam"
    """The paper's is adam."""
    momentum: NonNegativeFloat = 0.9
    """SGD's and Muon's momentum."""
    weight_decay: NonNegativeFloat = 0.0
    """Weight decay. The paper has none."""
    schedule: Literal["exponential", "cosine", "linear"] = "exponential"
    """How the learning rate falls."""
    decay_steps: PositiveInt = 180_000
    """The exponential schedule falls tenfold in this many steps."""
    warmup_steps: NonNegativeInt = 0
    """The learning rate first rises from zero for this long."""
    average_decay: ShareBelowOne = 0.9999
    """The most that the averaged weights keep of themselves in a step, unless --ema is set."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not (self.unfold and self.pad_multiple),
            "--pad-multiple is for lines, and --unfold for pages. Keep one.",
        )
        require(
            not (self.unfold and self.join_rows),
            "--unfold and --join-rows both unfold a page. For the second, use --cfg pages.",
        )
        require(self.init or not self.init_alphabet, "--init-alphabet needs --init.")
        require(
            not (self.val_folders and self.val_fraction),
            "--val-folders and --val-fraction both hold lines out. Keep one.",
        )
        if isinstance(layout := self.layout, Layout):
            self._check_layout(layout)
        require(
            all(layer < self.layers for layer, _, _ in self.unfold),
            f"--unfold needs layers from 0 to {self.layers - 1}.",
        )

    @property
    def validates(self) -> bool:
        return super().validates or bool(self.val_folders)

    def left_to_init(self) -> set[str]:
        """The options that are still as in the recipe that asks for the network of --init."""
        if not self.network_of_init:
            return set()
        usual = {name: getattr(Config, name) for name in _OF_INIT}
        for layer in read_recipe(self.cfg, type(self)) if self.cfg else ():
            usual |= layer
            if layer.get("network_of_init"):
                break
        return {name for name in _OF_INIT if getattr(self, name) == usual[name]} - self.from_flags

    def left_open(self) -> set[str]:
        unsaid = {"cut": "auto", "writing_size": None}
        return self.left_to_init() | {n for n, value in unsaid.items() if getattr(self, n) == value}

    def unused(self) -> dict[str, str]:
        has_lists = has_list(self.data, *self.val_data, self.init_alphabet)
        return {
            **super().unused(),
            **unless(has_lists, "a list as --data or --val-data", "image_root"),
            **unless(self.schedule == "exponential", "--schedule exponential", "decay_steps"),
            **unless(self.optimizer in ("sgd", "muon"), "--optimizer sgd or muon", "momentum"),
            **unless(self.encoder == "gated", "--encoder gated", *_GATED),
            **unless(self.encoder == "gated" or self.unfold, "--unfold", "layers"),
            **unless(self.join_rows, "--join-rows", "writing_size"),
            **unless(self.layout.reads_pages, "--join-rows or --unfold", "page_lines"),
            **unless(self.page_lines, "--page-lines", "grow_every"),
            **unless(self.unfold, "--unfold", "line_height"),
            **unless(self.encoder == "residual", "--encoder residual", *_RESIDUAL, "dropout"),
            **unless(self.weight_decay, "--weight-decay", "decay_norm_bias"),
            **unless(self.init, "--init", "keep_alphabet", "network_of_init"),
            **unless(self.ema is None, "dropping --ema", "average_decay"),
        }

    @property
    def most_decay(self) -> float:
        return self.average_decay if self.ema is None else self.ema

    @property
    def shapes_vary(self) -> bool:
        return self.pad_multiple is not None or self.join_rows

    @property
    def row_height(self) -> int:
        return self.line_height if self.unfold else self.height

    @property
    def line_stride(self) -> int:
        """The pixels that a character needs in a line."""
        return 4 if self.unfold else self.layout.stride

    @property
    def line_end(self) -> str:
        return "\n" if self.keep_line_breaks else " "

    @property
    def spelling(self) -> Spelling:
        return Spelling(self.normalization, self.delete_characters)

    @property
    def layout(self) -> AnyLayout:
        colours = 3 if self.colour else 1
        stretches = {layer: (height, width) for layer, height, width in self.unfold}
        if self.encoder == "residual":
            return ResidualLayout(
                colours=colours,
                height=self.row_height,
                stages=self.stages,
                context_channels=self.context_channels,
                context_layers=self.context_layers,
                layers=self.layers,
                stretches=stretches,
                joins_rows=self.join_rows,
            )
        resizes: dict[int, Resize] = dict.fromkeys(self.pool, "pool")
        resizes.update((layer, "narrow") for layer in self.narrow)
        return Layout(
            colours=colours,
            stem_channels=self.stem_channels,
            layers=self.layers,
            channels=dict(self.channels),
            multiplier=self.multiplier,
            resizes=resizes | stretches,
            row_height=self.row_height,
            joins_rows=self.join_rows,
        )

    def _check_layout(self, layout: Layout) -> None:
        named = {
            "channels": [layer for layer, _ in self.channels],
            "pool": self.pool,
            "narrow": self.narrow,
            "unfold": [layer for layer, _, _ in self.unfold],
        }
        for name, layers in named.items():
            require(
                len(set(layers)) == len(layers) and all(0 <= n < self.layers for n in layers),
                f"{flag(name)} names the layers {list(layers)}. With --layers {self.layers}, "
                f"name each of 0 to {self.layers - 1} at most once.",
            )
        require(
            len(layout.resizes) == len(self.pool) + len(self.narrow) + len(self.unfold),
            "A layer has one resize at most. Name it in just one of --pool, --narrow and --unfold.",
        )
        require(
            all((layout.channels_after(layer) or 0) >= 2 for layer in layout.channels),
            "Each width in --channels, times --multiplier, must be at least 2.",
        )
        smallest = (self.height, min(self.width, self.pad_multiple or self.width))
        require(
            all(min(size) >= 1 and max(size) >= 2 for size in layout.map_sizes(smallest)),
            f"The resizes leave nothing of an image of {smallest[0]} × {smallest[1]}. Raise "
            "--height, --width or --pad-multiple, or drop a layer from --pool or --narrow.",
        )


@dataclass(frozen=True, kw_only=True)
class FinderConfig(RecipeConfig):
    """Train a line finder on PAGE or ALTO files with baselines. It needs no transcripts."""

    TASK = "htr_finder"
    DEFAULT_RECIPE = "configs/train_finder.py"
    METRICS: ClassVar = {"f1": "max", "found": "max", "false": "min"}
    FREE_ON_RESUME = RecipeConfig.FREE_ON_RESUME | {"image_root", "skip_unreadable"}

    lr: float = 0.006
    steps: int | None = 10_000
    batch_size: int = 8
    validate_every: int | None = 250
    """Steps between validations."""
    checkpoint_every: int | None = 250
    """Steps between checkpoints."""
    best_metric: str = "f1"
    decay_norm_bias: bool = False

    image_root: Path | None = None
    """The scans' folder. By default the XML file's own, the one above, or its images/."""
    skip_unreadable: bool = False
    """Leave out the pages that cannot be used, and name them, instead of stopping."""
    channels: Annotated[int, Field(ge=4)] = 32
    """The network's width at a quarter of the resolution."""
    weight_decay: NonNegativeFloat = 0.05
    """Weight decay."""
    short_weight: NonNegativeFloat = 6.0
    """How much more a pixel counts in a short line, such as a page number, or between columns."""
