"""Whether a script makes `Run`'s calls in an order that trains, and that can be resumed."""

from collections.abc import Collection

from torch.optim import Optimizer

from ..doubts import doubt
from ..errors import require


class CallOrder:
    def __init__(self) -> None:
        self.is_entered = self.in_loop = self._has_looped = False
        self._updates = 0
        self._is_pending = self._updated_too_early = self._has_gone_backward = False

    @property
    def step_is_done(self) -> bool:
        """Whether the step that is under way has applied its gradients."""
        return self._updates > 0 and not self._is_pending

    def set_up(self) -> None:
        require(self.is_entered, "Use the run inside `with Run(cfg) as run:`.")

    def restore(self) -> None:
        self.set_up()
        require(
            not self._has_looped,
            "run.restore came after run.steps, too late for a resume. Move it before the loop.",
        )

    def begin_loop(self, parts: Collection[object], has_model: bool) -> None:
        require(not self.in_loop, "run.steps was called inside its own loop. Use one loop.")
        require(
            has_model,
            "Call run.restore(model=..., optimizer=...) before run.steps, or the run's checkpoints "
            "hold no weights.",
        )
        groups = [g for part in parts if isinstance(part, Optimizer) for g in part.param_groups]
        has_scheduler = any(hasattr(part, "optimizer") for part in parts)
        if any("initial_lr" in group for group in groups) and not has_scheduler:
            doubt("A resume would restart the scheduler. Give it to run.restore too.")
        self.in_loop = self._has_looped = True

    def end_loop(self) -> None:
        self.in_loop = False

    def backward(self) -> None:
        self._updated_too_early |= self._updates > 0 and not self._has_gone_backward
        self._is_pending = self._has_gone_backward = True

    def update(self, optimizer: Optimizer, parts: Collection[object]) -> None:
        self._is_pending, self._updates = False, self._updates + 1
        if any(optimizer.state.values()) and optimizer not in parts:
            name = type(optimizer).__name__
            doubt(f"A resume would lose the state of {name}. Give it to run.restore too.")

    def report(self) -> None:
        if not self.in_loop:
            doubt("run.report outside the loop of run.steps records nothing. Move it inside.")

    def validates_unsaved(self) -> None:
        doubt("No checkpoint holds the network that is validated. Give it to run.restore too.")

    def begin_step(self) -> None:
        self._updates = 0
        self._is_pending = self._updated_too_early = self._has_gone_backward = False

    def end_step(self) -> None:
        require(
            not (self._is_pending and self._updated_too_early),
            "run.update came before run.backward, and so had no gradients. Swap the two.",
        )
        if self._is_pending:
            doubt(
                "A step ended with gradients that no run.update has applied, and a checkpoint "
                "holds none. Call run.update(optimizer) after the step's last run.backward."
            )
