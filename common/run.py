"""`Run` does a training script's chores, so that the script can show just its step."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn, ParamSpec, Self, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from . import cluster, distributed
from .cluster import catch_stop_signals
from .data import (
    Order,
    StepLoader,
    StepSampler,
    TrainingSet,
    as_training_set,
    check_batch_size,
    collate_samples,
    zip_steps,
)
from .doubts import anyway, going_on
from .errors import Diverged, Hang, UserError, require
from .formats.splits import Source, marks_of_training
from .logs import log
from .meters import Averager
from .options import Checkpointing, CommonConfig, require_storable_options
from .precision import (
    Precision,
    choose_algorithms,
    choose_precision,
    has_bf16,
    pad_small_maps,
    use_channels_last,
)
from .recompute import recompute_activations
from .runtime.checkpointer import Checkpointer
from .runtime.devices import freezing_live_objects, keeping_freed_memory
from .runtime.order import CallOrder
from .runtime.reporter import Reporter, Scores
from .runtime.run_folder import RunFolder, Status
from .runtime.sync_bn import synchronise_batch_norm
from .runtime.timing import StepProfiler, TrainingProgress
from .runtime.updates import Exchange, Updater, parameters_of, replicated_parameters
from .runtime.watchdog import Watchdog
from .script import has_timed_out, share_error
from .seeds import Stream, generator, seed_globals
from .shards import Stateful, is_sharded, match_layouts

Network = TypeVar("Network", bound=nn.Module)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_LOADING = "waiting for data"


@dataclass(frozen=True)
class Step:
    index: int
    """The number of steps done before this one."""
    epoch: int
    """The number of epochs done before this step."""
    validates: bool
    batches: list[Any]

    def micro_batches(self) -> Iterator[Any]:
        return iter(self.batches)


class Run:
    """The ranks, the run folder, the log and the signals of one training run.

    Every rank makes the same calls, in the same order.
    """

    def __init__(self, cfg: CommonConfig) -> None:
        require(cfg.out, "A run needs a folder. Pass --out DIR.")
        assert cfg.out is not None
        require_storable_options(cfg)
        self.cfg, self.folder = cfg, RunFolder(cfg.out)
        self.scores = Scores(cfg.best_metric, cfg.METRICS[cfg.best_metric.rpartition("/")[2]])
        self._averager, self._flags = Averager(), distributed.AsyncFlags()
        self._status: Status = "running"
        self._order, self._is_stepping, self._is_validating = CallOrder(), False, False
        self._failure: Exception | None = None
        self._first_step = self._total = 0
        self._loaders: list[StepLoader] = []

    def __enter__(self) -> Self:
        cfg = self.cfg
        with contextlib.ExitStack() as stack:
            self._stop_request = stack.enter_context(catch_stop_signals())
            minutes = max(30, 4 * cfg.hang_minutes)  # the watchdog comes first
            timeout = timedelta(minutes=minutes) if cfg.hang_minutes else timedelta(days=20)
            self.device = stack.enter_context(distributed.process_group(cfg.device, timeout))
            check_batch_size(cfg.batch_size, distributed.world_size(), cfg.accumulate)
            self.micro_batch_size = cfg.batch_size // cfg.accumulate // distributed.world_size()
            if self.device.type == "cpu":
                stack.enter_context(keeping_freed_memory(large_blocks=not cfg.saves_memory))
            self._precision = Precision(cfg.precision, self.device)
            self._exchange = None
            if distributed.world_size() > 1:
                half = cfg.exchange_precision == "bf16"
                self._exchange = Exchange(
                    self._replicated, self.device, cfg.accumulate, half, timeout
                )
                stack.callback(self._exchange.close)
            self._updater = Updater(self._precision, cfg.accumulate, self._exchange)

            self._reporter = Reporter(cfg, self.folder, self.scores, self._stop_request)
            stack.enter_context(self._reporter)
            self._checkpointer = Checkpointer(cfg, self.folder)
            stack.callback(self._checkpointer.close)
            stack.enter_context(going_on(self._checkpointer.facts["anyway"]))
            choose_algorithms(self.device, cfg.deterministic, cfg.shapes_vary)
            anyway.set(cfg.anyway or self.resumed)  # what it has accepted once, it accepts again
            self._checkpointer.restore({"validation": self.scores, "loss_scale": self._updater})
            self._reach(self._checkpointer.saved_step or 0)
            best, kept = self.scores.best, distributed.object_from_main(self.folder.best.exists())
            if best and best["step"] != self.step and not kept:
                self.scores.best = None  # those weights stayed in another folder
            self._reporter.introduce(self._precision, self._checkpointer)
            self._watchdog = Watchdog(
                cfg.hang_minutes, self._reporter, self._save_in_a_hang, self._gives_up_first_step
            )
            stack.callback(self._watchdog.close)
            seed_globals(cfg.seed, Stream.WEIGHTS)
            self._stack, self._order.is_entered = stack.pop_all(), True
        return self

    def __exit__(self, *error: Any) -> None:
        self._watchdog.advance(self.step, "ending", is_timed=False)
        if any(error):
            if isinstance(error[1], torch.OutOfMemoryError):
                error[1].add_note(self.cfg.memory_advice)
            if self._is_validating and self._order.step_is_done:
                self._save_after_failed_validation(error[1])
            if has_timed_out(error[1]) and distributed.is_first_to("time out"):
                self._reporter.requeue_after_hang()
            self._stack.__exit__(*error)
            return
        with self._stack:
            if self._order.in_loop:
                self._end_after_break()
            if self.cfg.uses_cuda_graphs and self.device.type == "cuda":
                torch.cuda.synchronize()
                torch.compiler.reset()  # NCCL cannot end while a graph holds its collectives
                gc.collect()
            requeues = self._status == "interrupted" and distributed.is_main()
        if requeues:
            cluster.requeue(self._stop_request.is_warning)

    # Setting up

    @property
    def resumed(self) -> bool:
        return self._checkpointer.resumed_from is not None

    def loader(
        self,
        dataset: TrainingSet | Dataset,
        collate: Callable[[list[Any]], Any] = collate_samples,
        order: Order | None = None,
        batch_size: int | None = None,
    ) -> StepLoader:
        """A loader that can start at any step. `batch_size` is global, and by default the run's."""
        self._order.set_up()
        cfg, samples, number = self.cfg, as_training_set(dataset), len(self._loaders)
        unreadable = self._checkpointer.check_data(samples.fingerprint, number)
        # Two sets of one size must not be paired row by row. Two views of one set must.
        first = self._loaders[0].dataset if number else samples
        is_first = not number or (samples is dataset and samples.fingerprint == first.fingerprint)
        own_seed = int(generator(cfg.seed, Stream.LOADER, number).integers(2**32))
        sampler = StepSampler(
            len(samples),
            batch_size or cfg.batch_size,
            seed=cfg.seed if is_first else own_seed,
            accumulate=cfg.accumulate,
            rank=distributed.rank(),
            ranks=distributed.world_size(),
            order=order,
        )
        loader = StepLoader(samples, sampler, self.device, cfg.workers, collate, unreadable)
        self._loaders.append(loader)
        self._reporter.unreadable.append(loader.unreadable)
        return loader

    def total_steps(self, loader: StepLoader) -> int:
        return self.cfg.steps or self.cfg.epochs * loader.steps_per_epoch

    def prepare(
        self,
        model: Network,
        *,
        sync_bn: bool = False,
        channels_last: bool = True,
        recompute: Checkpointing = "none",
    ) -> Network:
        """Put a network on the device, equal on all ranks, and compile it if that was asked."""
        self._order.set_up()
        if sync_bn and distributed.world_size() > 1:
            if self.device.type == "cuda":
                model = cast(Network, synchronise_batch_norm(model))
            else:
                log.info("Synchronised BN needs GPUs, so each rank keeps its own statistics.")
        self._choose_precision(model)
        if self.device.type == "cpu":
            pad_small_maps(model, self._precision.name)
        model.to(self.device)
        recompute_activations(model, recompute)
        if channels_last:
            use_channels_last(model)
        for optimizer in self._optimizers():  # one that was restored first must follow its weights
            optimizer.load_state_dict(optimizer.state_dict())
            match_layouts(optimizer)
        replicated = [p for p in model.parameters() if not is_sharded(p)]
        distributed.copy_from_main([*replicated, *model.buffers()])
        if self.cfg.compile:
            # Without a frame around it, torch 2.11 does not trace an nn.Sequential.
            with torch._dynamo.config.patch(wrap_top_frame=True):
                model.compile(**self._compile_options)  # in place: the state dict keeps its names
        return model

    def _choose_precision(self, model: nn.Module) -> None:
        """The first network decides what `auto` is, and a resume keeps that where it can."""
        if self.cfg.precision != "auto":
            return
        chosen, before = self._checkpointer.facts["auto_precision"], self._precision.name
        name = chosen.setdefault(self.device.type, choose_precision("auto", self.device, model))
        if self.device.type == "cpu":  # the ranks' processors may differ
            can = all(distributed.gather_objects(has_bf16(self.device)))
            self._precision.name = chosen["cpu"] = name if can else "fp32"
        if self._precision.name != before:
            log.info(f"For this network on this CPU, --precision auto is {name}.")

    def compile(self, loss: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        """A function to call in place of a loss or its module: compiled, if --compile asks."""
        return torch.compile(loss, **self._compile_options) if self.cfg.compile else loss

    @property
    def _compile_options(self) -> dict[str, Any]:
        return {} if self.cfg.compile_mode == "default" else {"mode": self.cfg.compile_mode}

    def restore(self, *, model: nn.Module, **parts: Stateful) -> None:
        """Put these parts into every checkpoint, and load them if the run is resumed."""
        self._order.restore()
        if parts.get("average") is model:  # without --ema
            del parts["average"]
        self._checkpointer.restore({"model": model, **parts})

    def attach(self, **constants: Any) -> None:
        """Put plain values that predicting needs, such as class names, into every checkpoint."""
        self._checkpointer.attach(constants)

    def note_files(self, count: int, file_of: Callable[[int], Source]) -> None:
        """Let evaluate.py recognise the training files by their content, wherever they lie."""
        if distributed.is_main():
            stored = self.attached("training_files")
            self.attach(training_files=stored or marks_of_training(count, file_of))

    def check_classes(self, key: str, names: Sequence[str]) -> None:
        """Refuse to resume if the classes that were attached as `key` had other names."""
        self._checkpointer.check_classes(key, names)

    def fingerprint_network(self, example: Any) -> None:
        """Let checkpoints notice if other code loads them. `example` is shaped as a small input."""
        self._checkpointer.fingerprint_network(example)

    def attached(self, name: str) -> Any:
        """What was attached before this run was resumed; None in a new run. Ask before the loop."""
        return self._checkpointer.stored(name)

    # Inside a step

    @property
    def precision(self) -> str:
        """What `--precision` has come to, once the network is prepared."""
        return self._precision.name

    def autocast(self) -> torch.autocast:
        return self._precision.autocast()

    def backward(self, loss: Tensor) -> None:
        self._order.backward()
        self._advance("in a backward pass")
        self._updater.backward(loss)

    def update(self, optimizer: Optimizer, clip_norm: float | None = None) -> None:
        self._advance("in an update")
        self._updater.update(optimizer, clip_norm, self._optimizers())
        self._advance("after an update", is_timed=not self._is_validating)
        self._order.update(optimizer, self._checkpointer.parts.values())

    def log(self, **metrics: Tensor | float) -> None:
        """Add to the means of the next log line. Tensors stay on the device until then."""
        self._averager.add(**metrics)

    @contextlib.contextmanager
    def evaluating(self, model: nn.Module) -> Iterator[None]:
        """Eval mode and no gradients, with rank 0's BN statistics: those that are saved.

        If `model` is a copy of the network, such as an average, the other scripts then use it too.
        """
        if not self._checkpointer.note_validated(model):
            self._order.validates_unsaved()
        self._advance("validating", is_timed=False)
        self._require_finite_losses()
        distributed.copy_from_main(model.buffers())
        modes = {module: module.training for module in model.modules()}
        model.eval()
        # Uneven evaluation batches would each be compiled anew.
        eager = torch.compiler.set_stance if self.cfg.compile else contextlib.nullcontext
        # A CPU stays in float32, so that evaluate.py repeats these figures.
        precision = contextlib.nullcontext() if self.device.type == "cpu" else self.autocast()
        with torch.no_grad(), precision, eager("force_eager"):
            yield
        for module, training in modes.items():
            module.training = training

    def report(self, metrics: Mapping[str, float]) -> None:
        """Record this step's validation. The metrics must be the same on every rank."""
        self._order.report()
        self._validation = dict(distributed.object_from_main(metrics))

    @property
    def validates_start(self) -> bool:
        """Whether a new run starts from trained weights, which training may make worse."""
        return self.cfg.validates and self.cfg.starts_trained and not self.resumed

    def report_untrained(self, metrics: Mapping[str, float]) -> None:
        """Record a validation before a new run's loop. The start is best.pt until it is beaten."""
        self._reporter.untrained(dict(distributed.object_from_main(metrics)))

    # The loop

    def steps(self, loader: StepLoader, *more: StepLoader) -> Iterator[Step]:
        """Yield the steps that remain, and log, save and stop between them.

        With `more` loaders, a micro-batch is a tuple of one from each. The first counts the epochs.
        """
        require(
            all(each in self._loaders for each in (loader, *more)),
            "run.steps takes what run.loader returns. Give your data set to run.loader first.",
        )
        if self._order.in_loop and not self._is_stepping:
            self._end_after_break()
        parts = self._checkpointer.parts
        self._order.begin_loop(parts.values(), has_model="model" in parts)
        cfg, per_epoch, total = self.cfg, loader.steps_per_epoch, self.total_steps(loader)
        stop = total if cfg.max_steps is None else min(total, cfg.max_steps)
        self._per_epoch, self._total, self._saved_at = per_epoch, total, time.monotonic()
        self._reporter.begin(per_epoch, total)
        self._checkpointer.continue_settings()
        self._checkpointer.adopt(self._lasting_copies())
        if self.scores.best and not (self.resumed or self.step):
            self.scores.last = self.scores.best  # a threshold in it belongs to these weights alone
            self._checkpointer.hold_start()
            self.scores.last = None
        anyway.set(self._checkpointer.facts["anyway"])

        self._is_stepping, self._first_step = True, self.step
        with contextlib.ExitStack() as stack:
            self._stack.callback(stack.close)  # an error's traceback keeps this generator alive
            stack.callback(setattr, self, "_is_stepping", False)
            stack.callback(self._advance, "after its loop", is_timed=False)
            stack.enter_context(freezing_live_objects())
            self._progress = TrainingProgress(self.step, stop, cfg.batch_size)
            stack.callback(self._progress.close)
            batches = zip_steps([loader, *more], self.step, stop)
            stack.callback(batches.close)
            traced = (self.step, stop if cfg.profile else self.step)
            profiler = StepProfiler(self.folder.trace, self.device, *traced)
            stack.callback(profiler.close)
            profiler.reach(self.step)
            timed_batches = self._progress.timed(batches)
            for index in range(self.step, stop):
                micro_batches, done = self._load(timed_batches), index + 1
                validates = done % (cfg.validate_every or per_epoch) == 0 or done == total
                if validates := validates and cfg.validates:
                    self._hold_checkpoint()
                self.begin_step(index)
                yield Step(index, index // per_epoch, validates, micro_batches)
                self._order.end_step()
                profiler.reach(done)
                if self._end_step(is_last=done == stop):
                    break
        self._end("interrupted" if self.step < stop else "stopped")

    def begin_step(self, index: int) -> None:
        """`steps` calls it. So must a tool that takes steps of its own, to time them."""
        self._validation = {}
        self._order.begin_step()
        self._advance("in a forward pass")
        seed_globals(self.cfg.seed, Stream.STEP, index, distributed.rank())
        if self._exchange:
            self._exchange.begin_step()
        if self.cfg.uses_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()

    def _load(self, batches: Iterator[list[Any]]) -> list[Any]:
        self._advance(_LOADING)
        try:
            micro_batches = next(batches)
        except Exception as error:
            # Several ranks hear of it two steps earlier, unless it is in their first step.
            if distributed.world_size() > 1:
                raise
            if self.step > (self._checkpointer.saved_step or 0):
                self._failure = error
                self._save()
            self._fail(error)
        if self.step == self._first_step:  # the next step's data may have failed already
            self._flags.reduce(False, False, False, self._loading_failure() is not None)
        return micro_batches

    def _end_step(self, is_last: bool) -> bool:
        """Log and save if that is due. Returns whether a signal asks the run to stop."""
        cfg, done = self.cfg, self.step + 1
        self._is_validating = False
        self._checkpointer.drop_held()
        self._updater.rescale()
        self._advance("at the end of a step")
        logs = is_last or bool(self._validation) or done % cfg.log_every == 0
        due = done % (cfg.checkpoint_every or self._per_epoch) == 0 or self._is_snapshot(done)
        self._reach(done)
        self._progress.advance()
        interrupted, overdue = self._agree(wait=logs or due)
        stops = interrupted or self._failure is not None
        if logs or stops:
            self._require_finite_losses()
            metrics = self._averager.result() | self._updater.overflow_metrics()
            self._reporter.training(metrics, self._progress)
        improved = bool(self._validation) and self._reporter.validation(self._validation)
        if is_last or due or stops or overdue or improved:
            self._save()
        if self._failure:
            self._fail(self._failure)
        return interrupted

    def _end_after_break(self) -> None:
        """Only here is it known that the script left its loop on purpose, and not by an error."""
        if self._exchange:
            self._exchange.meet(
                f"Rank {distributed.rank()} left the loop of run.steps, and another rank did not. "
                "Decide on a value that all ranks share, such as a validation metric."
            )
        if self._order.step_is_done:
            self._end_step(is_last=True)
        self._end("stopped")

    def _end(self, if_cut_short: Status) -> None:
        self._order.end_loop()
        self._is_validating = False
        if self._checkpointer.saved_step != self.step:  # --max-steps 0, or a break within a step
            self._agree(wait=True)
            self._save()
        self._checkpointer.wait()
        self._status = "finished" if self.step >= self._total else if_cut_short
        self._reporter.end(self._status)

    def _reach(self, step: int) -> None:
        self.step = self._reporter.step = step

    def _advance(self, doing: str, is_timed: bool = True) -> None:
        self._watchdog.is_first_step = self._is_stepping and self.step == self._first_step
        self._watchdog.advance(self.step, doing, is_timed and self._is_stepping)

    def _gives_up_first_step(self) -> bool:
        """In the watchdog's thread."""
        is_asked = self._stop_request.received or cluster.launcher_asks_to_stop()
        return is_asked and not self._is_validating

    def _loading_failure(self) -> Exception | None:
        return next(filter(None, (loader.failure for loader in self._loaders)), None)

    def _optimizers(self) -> list[Optimizer]:
        return [part for part in self._checkpointer.parts.values() if isinstance(part, Optimizer)]

    def _replicated(self) -> list[Tensor]:
        return replicated_parameters(self._checkpointer.parts.values())

    def _agree(self, wait: bool) -> tuple[bool, bool]:
        """Whether to stop, and whether the clock asks for a checkpoint: on any rank, so on all.

        The answer is a step late, unless the ranks are about to wait for each other anyway.
        """
        self._checkpointer.check()
        # Only rank 0 looks, since it shares the launcher's machine and sees its file at once.
        asked = self._stop_request.received
        asked |= distributed.is_main() and cluster.launcher_asks_to_stop()
        overdue = time.monotonic() - self._saved_at >= 60 * self.cfg.checkpoint_minutes
        failure, has_new = self._loading_failure(), any(each.unreported for each in self._loaders)
        stops, saves, has_unreadable, fails = self._flags.reduce(
            asked, overdue, has_new, failure is not None, wait=wait
        )
        if fails:
            self._failure = share_error(failure)
        elif has_unreadable:
            try:
                for loader in self._loaders:
                    loader.report_unreadable()
            except UserError as too_many:
                self._failure = too_many
        return stops, saves

    def _require_finite_losses(self) -> None:
        is_finite, scale = self._updater.losses_were_finite(), self._updater.loss_scale
        skipped = self._updater.skipped
        has_collapsed = (skipped and scale < 1) or skipped >= self.step >= max(10, self._total)
        if is_finite and not has_collapsed:
            return
        self._checkpointer.wait()
        if not is_finite:
            raise self._checkpointer.diverged(
                f"The loss became NaN or infinite by step {self.step}"
            )
        raise self._checkpointer.diverged(
            f"The gradients keep overflowing in fp16: by step {self.step}, "
            f"{skipped} updates were skipped and the loss scale fell to {scale:g}",
            "Look for a NaN in the backward pass, or use --precision bf16 or fp32",
        )

    def _save(self) -> None:
        self._require_finite_losses()
        self._advance("saving", is_timed=False)
        if not self._failure:  # samples that have just vanished will be back
            self._checkpointer.note_unreadable(self._reporter.unreadable)
        self._checkpointer.save(self.step, self._lasting_copies())
        self._reporter.checkpoint()
        self._saved_at = time.monotonic()

    # Keeping the healthy steps after an error

    def _fail(self, error: Exception) -> NoReturn:
        self._checkpointer.wait()
        if self._checkpointer.saved_step == self.step:
            log.info(f"Step {self.step} is saved in {self.folder.last}.")
        if isinstance(error, Hang) and distributed.is_main():
            self._reporter.requeue_after_hang()
        distributed.barrier()  # the first rank to exit ends the others
        raise error

    def _hold_checkpoint(self) -> None:
        self._require_finite_losses()
        self._advance("saving", is_timed=False)
        self._checkpointer.note_unreadable(self._reporter.unreadable)
        self._checkpointer.hold(self.step, self._lasting_copies())
        self._is_validating = True

    def _save_after_failed_validation(self, error: BaseException) -> None:
        if isinstance(error, Diverged):
            return
        try:
            self._checkpointer.save_held()
            if isinstance(error, Exception) and distributed.all_arrive(f"failed{self.step}", 20):
                self._reach(self.step + 1)
                self._require_finite_losses()
                self._checkpointer.save_unvalidated(self.step)
                self._fail(error)
            self._checkpointer.wait()
        except Exception as second:  # the first error is the one to tell
            if second is not error:
                log.warning(f"Saving failed too: {second}")

    def _save_in_a_hang(self) -> None:
        """In the watchdog's thread. Only between two steps is the state whole."""
        if not distributed.is_main():
            return
        self._checkpointer.save_held()
        parts = self._checkpointer.parts.values()
        weights = [p for optimizer in self._optimizers() for p in parameters_of(optimizer)]
        weights += [p for part in parts if isinstance(part, nn.Module) for p in part.parameters()]
        needs_others = self._exchange and any(map(is_sharded, weights))  # to join the shards
        is_whole = self._watchdog.doing == _LOADING and not needs_others
        if is_whole and self.step > (self._checkpointer.saved_step or 0):
            self._checkpointer.save(self.step, self._lasting_copies())
        self._checkpointer.wait()

    def _is_snapshot(self, step: int) -> bool:
        every = (self.cfg.keep_every or 0) * self._per_epoch
        return every > 0 and step > 0 and step % every == 0

    def _lasting_copies(self) -> list[Path]:
        """The other names that this step's checkpoint is kept under."""
        best = self.scores.best
        # Until the first validation, the newest weights are the best that are known.
        is_best = self.cfg.validates and (best is None or best["step"] == self.step)
        snapshot = self.folder.snapshot(self.step // self._per_epoch)
        copies = {self.folder.best: is_best, snapshot: self._is_snapshot(self.step)}
        return [path for path, is_due in copies.items() if is_due]
