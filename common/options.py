"""The options that every task's train.py starts from, and how any options are checked."""

import enum
import functools
import json
import os
import re
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args, get_type_hints

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from tyro.conf import Suppress

from .cluster import DeviceName
from .encoders import SOURCES, is_public
from .errors import UserError, require, suggest
from .metrics import name_sets
from .start import place_of, source_folder

Share = Annotated[float, Field(ge=0, le=1)]
ShareBelowOne = Annotated[float, Field(ge=0, lt=1)]
ShareAboveZero = Annotated[float, Field(gt=0, le=1)]
PrecisionName = Literal["auto", "fp32", "bf16", "fp16"]
Checkpointing = Literal["none", "blocks", "segments"]
TuneMode = Literal["all", "norms", "none"]
Rgb = tuple[float, float, float]
CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def typed(options: type, name: str, value: Any, called: str) -> Any:
    """`value` as the annotated type of an option, within its range. `called` is for the message."""
    default = getattr(options, name, ...)
    if repr(value) == repr(default):
        return default  # it may stray from its type, as in `size: int = None`
    adapter, members = _annotation(options, name)
    stored = _map_items(plain(value), lambda x: members.get(x, x) if isinstance(x, str) else x)
    complaints = []
    for form in (value, stored, [stored]):  # one item may stand for a list of it
        try:
            (result,) = adapter.validate_python([form])
        except pydantic.ValidationError as error:
            complaints.append(error.errors()[0]["msg"])
            continue
        is_no_number = isinstance(value, str | bool) and type(result) in (int, float)
        require(not is_no_number, f"{called} must be a number, not {value!r}.")
        return _map_items(result, _at_home)
    rule = re.sub(r"^Input (should be|is not) |, got .*| for <class.*", "", complaints[0])
    raise UserError(f"{called} must be {rule}, not {value!r}.")


def _at_home(item: Any) -> Any:
    """`Path.expanduser` would refuse a file that is called ~backup."""
    return Path(os.path.expanduser(item)) if isinstance(item, Path) else item  # noqa: PTH111


@functools.cache
def _annotation(options: type, name: str) -> tuple[pydantic.TypeAdapter, dict[str, enum.Enum]]:
    """Its check, with any range that a base class gives the option; and its enums' members."""
    own, *inherited = (hints[name] for base in options.__mro__ if name in (hints := _hints(base)))
    parts = [part for kind in inherited for part in (kind, *get_args(kind))]
    ranges = [each for part in parts for each in getattr(part, "__metadata__", ())]
    settings = pydantic.ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)
    kind: Any = Annotated[own, None, *ranges]
    return pydantic.TypeAdapter(list[kind], config=settings), _enum_members(own)


@functools.cache
def _hints(options: type) -> dict[str, Any]:
    return get_type_hints(options, include_extras=True)


def _enum_members(kind: Any) -> dict[str, enum.Enum]:
    inner = {name: each for part in get_args(kind) for name, each in _enum_members(part).items()}
    return dict(kind.__members__) if isinstance(kind, enum.EnumType) else inner


def _map_items(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {change(key): _map_items(item, change) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_map_items(item, change) for item in value)
    return change(value)


def check_options(options: Any) -> None:
    """Convert each field of a dataclass to its annotated type, or refuse it."""
    for name in (field.name for field in fields(options)):
        value = typed(type(options), name, getattr(options, name), flag(name))
        object.__setattr__(options, name, value)


def typed_values(values: Mapping[str, Any], options: type, source: object) -> dict[str, Any]:
    """The same for some values that `source` gives to these options."""
    known = [field.name for field in fields(options)]
    for name in values:
        if name not in known:
            hint = suggest(name, known) or " Start a helper variable's name with _."
            raise UserError(f"{source}: unknown option {name}.{hint}")
    return {n: typed(options, n, value, f"{source}: {n}") for n, value in values.items()}


def plain(value: Any) -> Any:
    """As strings, numbers and lists, which JSON and `weights_only` both take."""
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, enum.Enum):
        return value.name
    if hasattr(value, "tolist"):  # NumPy's numbers
        return value.tolist()
    return str(value) if isinstance(value, Path) else value


def plain_values(options: Any) -> dict[str, Any]:
    return {field.name: plain(getattr(options, field.name)) for field in fields(options)}


def require_storable_options(options: Any) -> None:
    for name, value in plain_values(options).items():
        try:
            json.dumps(value)
        except TypeError:
            raise UserError(
                f"A checkpoint cannot hold {flag(name)} {value!r}. Annotate the option with its "
                "type: a number, string, path or enum, or a tuple, list or dict of them."
            ) from None


def unless(condition: object, need: str, *names: str) -> dict[str, str]:
    """For an `unused` method: unless the condition holds, these options have no effect."""
    return {} if condition else dict.fromkeys(names, need)


def has_list(*paths: Path | None) -> bool:
    return any(path and not path.is_dir() for path in paths)


@dataclass(frozen=True, kw_only=True)
class CommonConfig:
    """Train. Flags override the recipe, and the recipe overrides the paper's defaults."""

    TASK: ClassVar[str] = "custom"
    """Names the task in its checkpoints. A copied folder keeps it."""
    DEFAULT_RECIPE: ClassVar[str] = "cfg.py"
    """The recipe used without --cfg, in the task's folder."""
    OWN_DATA_RECIPE: ClassVar[str | None] = None
    """Takes the place of the demo's, as the base of a new run on the user's own data."""
    METRICS: ClassVar[dict[str, Literal["max", "min"]]] = {"loss": "min"}
    """The validation metrics that can pick `best.pt`, and which way is better."""
    FORMERLY: ClassVar[dict[str, Any]] = {}
    """For a new option whose default changes a run: its value in the runs from before it."""
    CORRECTED_RECIPES: ClassVar[dict[str, dict[str, Any]]] = {}
    """What the files in configs/ said before a correction. A run that began so keeps that."""
    FREE_ON_RESUME: ClassVar[frozenset[str]] = frozenset(
        {"cfg", "demo", "data", "val_data", "out", "resume", "force"}  # where things lie
        | {"log_every", "validate_every", "checkpoint_every", "checkpoint_minutes", "keep_every"}
        | {"anyway", "max_steps", "accumulate", "workers", "device", "compile", "deterministic"}
        | {"profile", "wandb", "compile_mode", "exchange_precision", "hang_minutes"}
    )
    """The options that a resume may change."""
    from_flags: ClassVar[Set[str]] = frozenset()
    """On the result of `load_config`: the options that the command line has set."""
    STARTING_FILES: ClassVar[tuple[str, ...]] = ("init",)
    """Options naming a file that only step 0 reads. A resume may move it, but not swap it."""
    PRIVATE: ClassVar[tuple[str, ...]] = ("wandb", "resume")
    """Options that an export leaves at their defaults. It leaves out every path anyway."""

    cfg: Path | None = None
    """The recipe: a Python file of assignments, or a name in configs/. By default cfg.py."""
    demo: bool = False
    """Marks the demo's settings. Without --data they train on generated data."""
    data: Path | None = None
    """Training data. The format is recognised from the path."""
    val_data: tuple[Path, ...] = ()
    """One or more validation sets."""
    val_fraction: ShareBelowOne = 0.0
    """Validate on this share of the training data, instead of --val-data."""
    out: Path | None = None
    """The run folder. By default runs/TASK/RECIPE, plus the job's id under SLURM."""

    seed: NonNegativeInt = 0
    """Decides the first weights, the order of samples and every augmentation."""
    lr: NonNegativeFloat = 0.1
    """The peak learning rate."""
    epochs: PositiveInt = 1
    """The run's length in epochs."""
    steps: PositiveInt | None = None
    """The run's length in steps, instead of --epochs."""
    batch_size: PositiveInt = 24
    """The global batch: samples in one step, over all ranks and micro-batches."""
    accumulate: PositiveInt = 1
    """Micro-batches in a step. More of them need less memory."""
    max_steps: NonNegativeInt | None = None
    """Stop, with a checkpoint, once this step is done. The schedule does not change."""

    log_every: PositiveInt = 50
    """Steps between log lines."""
    validate_every: PositiveInt | None = None
    """Steps between validations. By default one epoch."""
    checkpoint_every: PositiveInt | None = None
    """Steps between checkpoints. By default one epoch."""
    checkpoint_minutes: NonNegativeFloat = 30.0
    """Also write a checkpoint when the last one is this old."""
    hang_minutes: NonNegativeFloat = 10.0
    """End a run that makes no progress for this long, and name what is stuck. 0 never does."""
    keep_every: PositiveInt | None = None
    """Keep a lasting snapshot every so many epochs."""
    best_metric: str = "loss"
    """The validation metric that picks best.pt: METRIC (the mean over sets) or SET/METRIC."""
    wandb: str | None = None
    """Also log to this Weights & Biases project. It needs the wandb package."""

    device: DeviceName = "auto"
    """Where to compute. auto takes a GPU if there is one."""
    precision: PrecisionName = "auto"
    """auto is bf16 where the device has it and the network gains; else fp16 on a GPU, or fp32."""
    exchange_precision: Literal["fp32", "bf16"] = "fp32"
    """How gradients travel between the ranks. bf16 halves the bytes, for slow links."""
    compile: bool = False
    """Compile the networks and the losses with torch.compile."""
    compile_mode: CompileMode = "default"
    """torch.compile's mode. reduce-overhead replays CUDA graphs, which suits small batches."""
    profile: bool = False
    """Trace a few early steps into trace.json, and print where their time goes."""
    deterministic: bool = False
    """Trade GPU speed for exact repeats. CPU runs always repeat."""
    workers: NonNegativeInt | None = None
    """Loader processes for each rank. By default its spare cores."""

    init: Path | None = None
    """Start from these weights, ours or the authors': a file, or hf://OWNER/REPO/FILE."""
    resume: str = "auto"
    """auto continues the run in --out; never refuses a folder that holds one; or a checkpoint."""
    force: bool = False
    """Resume although options or data have changed."""
    anyway: bool = False
    """Go on although the input looks wrong, where a message has offered that."""
    takes_every_file: Suppress[bool] = False
    """True in a run from before validation files and loose videos were left out of training."""

    def __post_init__(self) -> None:
        check_options(self)
        require(
            not (self.uses_cuda_graphs and self.accumulate > 1),
            f"--compile-mode {self.compile_mode} replays CUDA graphs, which overwrite the "
            "gradients that --accumulate sums. Use max-autotune-no-cudagraphs instead.",
        )
        metric = self.best_metric.rpartition("/")[2]
        require(
            metric in self.METRICS,
            f"--best-metric: there is no metric {metric}.{suggest(metric, self.METRICS)} "
            f"Choose from {', '.join(self.METRICS)}.",
        )

    def unused(self) -> dict[str, str]:
        """The options that have no effect, each with what it needs. A flag for one is named."""
        return unless(self.validates, "--val-data", "best_metric", "validate_every")

    def left_open(self) -> set[str]:
        """The options that `settle` fills in: from --init, the data, or a stored run's record."""
        return set()

    def implied_defaults(self) -> dict[str, Any]:
        """Defaults that follow from other options. They stand where no recipe or flag speaks."""
        return {}

    @classmethod
    def task_name(cls) -> str:
        """As launch.sh takes it, such as exp/mine."""
        return str(place_of(folder)) if (folder := source_folder(cls)) else cls.TASK

    @property
    def training_sets(self) -> tuple[Path, ...]:
        return (self.data,) if self.data else ()

    @property
    def validates(self) -> bool:
        return bool(self.val_data or self.val_fraction)

    @property
    def starts_trained(self) -> bool:
        return bool(self.init)

    @property
    def kept_apart(self) -> tuple[Path, ...]:
        """The validation sets whose files are left out of training."""
        return () if self.takes_every_file else self.val_data

    @property
    def uses_cuda_graphs(self) -> bool:
        return self.compile and self.compile_mode in ("reduce-overhead", "max-autotune")

    @property
    def saves_memory(self) -> bool:
        """Whether these options give up speed for memory, so that the run should too."""
        return False

    @property
    def shapes_vary(self) -> bool:
        """Whether batches differ in size, so that a search for each one's kernels cannot pay."""
        return False

    @property
    def memory_advice(self) -> str:
        return "Raise --accumulate, which a resume may change."

    def check_best_metric_set(self) -> None:
        """Refuse a SET/METRIC whose set is not validated, before an epoch is spent on it."""
        wanted, _, metric = self.best_metric.rpartition("/")
        names = list(name_sets(self.val_data))
        require(
            not wanted or wanted in names,
            f"--best-metric {self.best_metric}: no validation set is called {wanted}. "
            f"Use {' or '.join([metric, *(f'{name}/{metric}' for name in names)])}.",
        )


@dataclass(frozen=True, kw_only=True)
class RecipeConfig(CommonConfig):
    """Further options, for a train.py that applies them as ours do."""

    FREE_ON_RESUME = CommonConfig.FREE_ON_RESUME | {"activation_checkpointing"}
    LESS_MEMORY: ClassVar[str] = "raise --accumulate, which a resume may change."
    """What suits the task if activation checkpointing is not enough."""

    activation_checkpointing: Checkpointing = "none"
    """Save memory by computing blocks, or runs of them, again in the backward pass."""
    clip_norm: PositiveFloat | None = None
    """Scale the network's gradient down to this norm, if it is larger."""
    decay_norm_bias: bool = True
    """With --no-decay-norm-bias, norms, biases and position embeddings get no weight decay."""
    ema: ShareBelowOne | None = None
    """Validate, predict and export with a moving average of the weights, of this decay."""

    @property
    def saves_memory(self) -> bool:
        return self.activation_checkpointing != "none"

    @property
    def memory_advice(self) -> str:
        first = "" if self.saves_memory else "pass --activation-checkpointing blocks, or "
        return f"To need less, {first}{self.LESS_MEMORY}"


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(RecipeConfig):
    """Further options, for a network that can start from a public encoder."""

    ENCODER: ClassVar[str] = "backbone"
    """The option that names it."""
    OF_ENCODER: ClassVar[tuple[str, ...]] = ("mean", "std", "image_size")
    """The options that take the encoder's own value where they are None."""

    mean: Rgb | None = None
    """Subtracted from RGB values in [0, 1]. None takes that of the starting weights."""
    std: Rgb | None = None
    """Then divides them."""
    pretrained: bool = False
    """Start from the public encoder's published weights."""
    tune: TuneMode = "all"
    """What trains in the encoder: all of it, only its norms, or none. New layers always train."""
    layer_decay: ShareAboveZero = 1.0
    """Each of the encoder's blocks learns at this share of the next one's rate, such as 0.75."""
    architecture: str | None = None
    """Filled in for an hf-hub: or local-dir: name, so that a checkpoint needs no download."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(min(self.std or [1]) > 0, f"--std must be positive, not {self.std}.")

    def left_open(self) -> set[str]:
        return {"architecture", *(name for name in self.OF_ENCODER if getattr(self, name) is None)}

    @property
    def public_encoder(self) -> str | None:
        """Its name, if the network has one."""
        return name if is_public(name := getattr(self, self.ENCODER)) else None

    @property
    def starts_trained(self) -> bool:
        return bool(self.init or self.pretrained)

    def implied_defaults(self) -> dict[str, Any]:
        if getattr(self, self.ENCODER).startswith(SOURCES):
            return dict.fromkeys(self.OF_ENCODER)
        return {"mean": None, "std": None} if self.starts_trained else {}

    def unused(self) -> dict[str, str]:
        trains = unless(self.tune != "none", "--tune all or norms", "layer_decay")
        return super().unused() | trains

    @property
    def scaling(self) -> tuple[Rgb, Rgb]:
        """The mean and the standard deviation, once `settle` has filled them in."""
        assert self.mean and self.std
        return self.mean, self.std
