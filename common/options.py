"""The options that every task's train.py starts from."""

import math
from collections.abc import Set
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Literal

from .cluster import DeviceName
from .encoders import SOURCES
from .errors import require, suggest
from .results import name_sets

PrecisionName = Literal["auto", "fp32", "bf16", "fp16"]
Checkpointing = Literal["none", "blocks", "segments"]
TuneMode = Literal["all", "norms", "none"]
Rgb = tuple[float, float, float]
CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require_at_least(options: object, least: float, *names: str) -> None:
    for name in names:
        value = getattr(options, name)
        require(
            value is None or value >= least, f"{flag(name)} must be at least {least}, not {value}."
        )


def require_share(options: object, *names: str, zero: bool = True, one: bool = True) -> None:
    """From 0 to 1. `zero` and `one` say whether the ends are allowed."""
    limits = f"{'at least' if zero else 'above'} 0 and {'at most' if one else 'below'} 1"
    for name in names:
        value = getattr(options, name)
        fits = value is None or 0 < value < 1 or (zero and value == 0) or (one and value == 1)
        require(fits, f"{flag(name)} must be {limits}, not {value}.")


def require_finite(options: Any) -> None:
    for field in fields(options):
        value = getattr(options, field.name)
        numbers = value if isinstance(value, tuple | list) else [value]
        finite = all(math.isfinite(each) for each in numbers if isinstance(each, float))
        require(finite, f"{flag(field.name)} must be a finite number, not {value}.")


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
    METRICS: ClassVar[dict[str, Literal["max", "min"]]] = {"loss": "min"}
    """The validation metrics that can pick `best.pt`, and which way is better."""
    FORMERLY: ClassVar[dict[str, Any]] = {}
    """For a new option whose default changes a run: its value in the runs from before it."""
    FREE_ON_RESUME: ClassVar[frozenset[str]] = frozenset(
        {"cfg", "demo", "data", "val_data", "out", "resume", "force"}  # where things lie
        | {"log_every", "validate_every", "checkpoint_every", "checkpoint_minutes", "keep_every"}
        | {"max_steps", "accumulate", "workers", "device", "compile", "deterministic"}
        | {"profile", "wandb", "compile_mode", "exchange_precision", "hang_minutes"}
    )
    """The options that a resume may change."""
    from_flags: ClassVar[Set[str]] = frozenset()
    """On the result of `load_config`: the options that the command line has set."""
    STARTING_FILES: ClassVar[tuple[str, ...]] = ("init",)
    """Options naming a file that only step 0 reads. A resume may move it, but not swap it."""

    cfg: Path | None = None
    """The recipe: a Python file of assignments, or a name in configs/. By default cfg.py."""
    demo: bool = False
    """Marks the demo's settings. Without --data they train on generated data."""
    data: Path | None = None
    """Training data. The format is recognised from the path."""
    val_data: tuple[Path, ...] = ()
    """One or more validation sets."""
    val_fraction: float = 0.0
    """Validate on this share of the training data, instead of --val-data."""
    out: Path | None = None
    """The run folder. By default runs/TASK/RECIPE, plus the job's id under SLURM."""

    seed: int = 0
    """Decides the first weights, the order of samples and every augmentation."""
    lr: float = 0.1
    """The peak learning rate."""
    epochs: int = 1
    """The run's length in epochs."""
    steps: int | None = None
    """The run's length in steps, instead of --epochs."""
    batch_size: int = 24
    """The global batch: samples in one step, over all ranks and micro-batches."""
    accumulate: int = 1
    """Micro-batches in a step. More of them need less memory."""
    max_steps: int | None = None
    """Stop, with a checkpoint, once this step is done. The schedule does not change."""

    log_every: int = 50
    """Steps between log lines."""
    validate_every: int | None = None
    """Steps between validations. By default one epoch."""
    checkpoint_every: int | None = None
    """Steps between checkpoints. By default one epoch."""
    checkpoint_minutes: float = 30.0
    """Also write a checkpoint when the last one is this old."""
    hang_minutes: float = 10.0
    """End a run that makes no progress for this long, and name what is stuck. 0 never does."""
    keep_every: int | None = None
    """Keep a lasting snapshot every so many epochs."""
    best_metric: str = "loss"
    """The validation metric that picks best.pt: METRIC (the mean over sets) or SET/METRIC."""
    wandb: str | None = None
    """Also log to this Weights & Biases project. It needs the wandb package."""

    device: DeviceName = "auto"
    """Where to compute. auto takes a GPU if there is one."""
    precision: PrecisionName = "auto"
    """auto is bf16 where the GPU has it, fp16 on older GPUs, and fp32 on a CPU."""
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
    workers: int | None = None
    """Loader processes for each rank. By default its spare cores."""

    init: Path | None = None
    """Start from these weights, ours or the authors': a file, or hf://OWNER/REPO/FILE."""
    resume: str = "auto"
    """auto continues the run in --out; never refuses a folder that holds one; or a checkpoint."""
    force: bool = False
    """Resume although options or data have changed."""

    def __post_init__(self) -> None:
        for field in fields(self):  # from Python, a path is often given as a string
            if field.type == Path | None and isinstance(value := getattr(self, field.name), str):
                object.__setattr__(self, field.name, Path(value))
        paths = [self.val_data] if isinstance(self.val_data, str | Path) else self.val_data
        object.__setattr__(self, "val_data", tuple(map(Path, paths)))
        require_finite(self)
        require_at_least(self, 0, "seed", "lr", "max_steps", "workers", "checkpoint_minutes")
        require_at_least(self, 0, "hang_minutes")
        require_at_least(self, 1, "epochs", "steps", "batch_size", "accumulate", "keep_every")
        require_at_least(self, 1, "log_every", "validate_every", "checkpoint_every")
        require_share(self, "val_fraction", one=False)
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

    def implied_defaults(self) -> dict[str, Any]:
        """Defaults that follow from other options. They stand where no recipe or flag speaks."""
        return {}

    @property
    def validates(self) -> bool:
        return bool(self.val_data or self.val_fraction)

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
    clip_norm: float | None = None
    """Scale the network's gradient down to this norm, if it is larger."""
    decay_norm_bias: bool = True
    """With --no-decay-norm-bias, norms, biases and position embeddings get no weight decay."""
    ema: float | None = None
    """Validate, predict and export with a moving average of the weights, of this decay."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.clip_norm is None or self.clip_norm > 0,
            f"--clip-norm must be positive, such as 5, not {self.clip_norm}. None turns it off.",
        )
        require_share(self, "ema", one=False)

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
    """Subtracted from RGB values in [0, 1]. None takes a public encoder's own."""
    std: Rgb | None = None
    """Then divides them."""
    tune: TuneMode = "all"
    """What trains in the encoder: all of it, only its norms, or none. New layers always train."""
    layer_decay: float = 1.0
    """Each of the encoder's blocks learns at this share of the next one's rate, such as 0.75."""
    architecture: str | None = None
    """Filled in for an hf-hub: or local-dir: name, so that a checkpoint needs no download."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_share(self, "layer_decay", zero=False)
        require(min(self.std or [1]) > 0, f"--std must be positive, not {self.std}.")

    def implied_defaults(self) -> dict[str, Any]:
        # timm/NAME keeps the task's defaults, as released commands expect.
        is_new = getattr(self, self.ENCODER).startswith(SOURCES)
        return dict.fromkeys(self.OF_ENCODER) if is_new else {}

    def unused(self) -> dict[str, str]:
        trains = unless(self.tune != "none", "--tune all or norms", "layer_decay")
        return super().unused() | trains

    @property
    def scaling(self) -> tuple[Rgb, Rgb]:
        """The mean and the standard deviation, once `with_encoder_values` has filled them in."""
        assert self.mean and self.std
        return self.mean, self.std
