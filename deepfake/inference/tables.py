"""The tables that evaluate.py prints."""

from collections.abc import Mapping

from common.metrics import Metrics
from common.scripts.outputs import format_columns

from ..metrics import FEWEST_FOR_INTERVAL, Scored
from ..verdicts import NO_VERDICTS, VERDICTS
from .perturbations import KINDS, SWEEP


def summary_table(
    results: Mapping[str, Scored], metrics: Mapping[str, Metrics], seen: list[str] | None
) -> str:
    """A row for each set, and for each of its methods if it has several."""
    first = next(iter(metrics.values()))
    shown = {name: name for name in ("video_auc", "video_ap", "video_accuracy", "frame_auc")}
    shown |= _rates(first)
    rows = [["", "real", "fake", *shown.values(), "95% of video_auc"]]
    for name, scored in results.items():
        figures, methods = metrics[name], scored.videos.methods
        for method in ["", *(methods if len(methods) > 1 else ())]:
            prefix = f"{method}_" if method else ""
            about = method or (methods[0] if len(methods) == 1 else "")
            label = f"  {method}" if method else name
            if figures.get(f"{about}_seen") == 0:
                label += " (unseen)"
            counts = [figures[f"{prefix}{kind}_videos"] for kind in ("real", "fake")]
            values = (f"{figures[prefix + key]:.4f}" for key in shown)
            low, high = (figures[f"{prefix}video_auc_{end}"] for end in ("low", "high"))
            interval = f"{low:.3f} to {high:.3f}" if low < high else "no spread"
            interval = "too few" if min(counts) < FEWEST_FOR_INTERVAL else interval
            rows.append([label, *(f"{count:,}" for count in counts), *values, interval])
    lines = [format_columns(rows)]
    if "threshold" in first:
        rows = [["videos called", *VERDICTS]] + [
            [f"{name}, {kind}", *(f"{figures[f'{kind}_called_{one}']:.1%}" for one in VERDICTS)]
            for name, figures in metrics.items()
            for kind in ("real", "fake")
        ]
        lines += ["", format_columns(rows), ""]
    else:
        lines.append(NO_VERDICTS)
    origin = (
        f"Trained on: {', '.join(seen)}." if seen else "The file does not name its training fakes."
    )
    return "\n".join([*lines, f"{origin} --json has all figures."])


def sweep_table(name: str, figures: Metrics) -> str:
    shown = {"video_auc": "video_auc", "frame_auc": "frame_auc"} | _rates(figures)
    labels = {f"{p}_": f"  {p.kind}, {KINDS[p.kind].unit} {p.strength:g}" for p in SWEEP}
    rows = [
        [label, *(f"{figures[prefix + key]:.4f}" for key in shown)]
        for prefix, label in ({"": "  as it is"} | labels).items()
    ]
    return format_columns([[name, *shown.values()], *rows])


def _rates(figures: Metrics) -> dict[str, str]:
    """Their keys and headings."""
    fitted = {"fake_called_fake": "found", "real_called_fake": "accused"}
    fixed = {"video_tpr_at_fpr": f"TPR@{100 * figures['fpr']:g}%"}
    return fixed | (fitted if "threshold" in figures else {})
