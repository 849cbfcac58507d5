"""Pictures of an evaluation."""

from collections.abc import Sequence
from pathlib import Path

from common.figures import literal, new_figure, save_figure

from .metrics import confusions, error_rate
from .reader import Reading
from .samples import Sample


def visible(character: str) -> str:
    return {"": "(none)", " ": "(space)", "\n": "(break)"}.get(character, character)


def draw_errors(results: Sequence[tuple[Sample, Reading]], title: str, path: Path) -> None:
    """Each image's error rate against its confidence, and the commonest confusions."""
    truths, texts = [sample.text for sample, _ in results], [one.text for _, one in results]
    figure = new_figure(9, 4)
    figure.suptitle(literal(title))
    left, right = figure.subplots(1, 2)
    rates = list(map(error_rate, truths, texts))
    left.scatter([reading.confidence for _, reading in results], rates, s=12, alpha=0.6)
    left.set(xlabel="confidence", ylabel="edits per character")
    commonest = confusions(truths, texts).most_common(15)[::-1]
    labels = [literal(f"{visible(true)} → {visible(read)}") for (true, read), _ in commonest]
    right.barh(labels, [count for _, count in commonest])
    right.set(xlabel="times", ylabel="truth → reading")
    save_figure(figure, path)
