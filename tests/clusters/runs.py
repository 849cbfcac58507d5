"""Short runs of the tasks' demos, and what must hold however they were disturbed."""

import torch

from tests.processes import checkpoint, history, summary


def short_run(out, steps, *flags):
    """Flags for a demo with small batches, a log line at every step, and no validation."""
    every = ["--log-every", 1, "--checkpoint-every", 10, "--val-data"]
    every += ["--anyway"]  # at this batch size video_ssl collapses, and would stop
    return [*every, "--batch-size", 6, "--steps", steps, "--workers", 0, "--out", out, *flags]


def tensors(nested, prefix=""):
    if isinstance(nested, dict):
        return {
            k: v for n, each in nested.items() for k, v in tensors(each, f"{prefix}/{n}").items()
        }
    return {prefix: nested} if isinstance(nested, torch.Tensor) else {}


def assert_same_run(disturbed, undisturbed):
    """Every stored tensor has the same bits, and every step stands once, with the same metrics."""
    status, steps = summary(undisturbed)["status"], summary(undisturbed)["step"]
    assert (summary(disturbed)["status"], summary(disturbed)["step"]) == (status, steps)
    for name in {"last.pt", "best.pt"} & {path.name for path in undisturbed.glob("checkpoints/*")}:
        expected = tensors(checkpoint(undisturbed, name))
        assert any(key.startswith("/optimizer") for key in expected)
        torch.testing.assert_close(tensors(checkpoint(disturbed, name)), expected, rtol=0, atol=0)
    assert [row["step"] for row in history(disturbed, "train")] == list(range(1, steps + 1))
    assert history(disturbed) == history(undisturbed)
