"""Score a page or line reader on transcribed images."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from dataclasses import dataclass
from pathlib import Path

from pydantic import NonNegativeInt

from common.config import parse_flags
from common.distributed import is_main, process_group
from common.errors import require
from common.formats.splits import holds_trained_files
from common.logs import log
from common.metrics import name_sets
from common.options import PrecisionName, has_list, unless
from common.script import run_script
from common.scripts.outputs import format_columns, publish
from common.weights import training_marks

from .dataset import warn_of_unknown_characters
from .formats.samples import is_source_of
from .inference.loading import ReadingOptions, load_reader
from .inference.plots import draw_errors
from .inference.report import Table, write_report
from .inference.scoring import Item, Scorer, break_down
from .text.reader import Reading, score_readings


@dataclass(frozen=True, kw_only=True)
class Options(ReadingOptions):
    """Score a reader on transcribed images. Under torchrun the ranks share the work."""

    OUTPUTS = ReadingOptions.OUTPUTS | {"report": "file"}

    data: tuple[Path, ...]
    """Exports with PAGE or ALTO files; or folders or lists of images, each with its .txt."""
    precision: PrecisionName = "fp32"
    """In float32 the figures repeat. auto is as fast as predict.py."""
    image_root: Path | None = None
    """The folder with an export's scans, or that the paths in a list start from."""
    report: Path | None = None
    """Write an HTML page with each image, its differences and the commonest confusions."""
    report_limit: NonNegativeInt = 2000
    """The report shows at most this many images of a set, the worst first."""
    plots: Path | None = None
    """Draw each set's error rates and confusions into this folder."""

    def unused(self) -> dict[str, str]:
        may_need = has_list(*self.data, self.alphabet) or any(
            any(path.rglob("*.[xX][mM][lL]")) for path in self.data if self.image_root
        )
        unused = unless(may_need, "a list or an export in --data", "image_root")
        return super().unused() | unused | unless(self.report, "--report", "report_limit")


_ROWS_SHOWN = 12


def evaluate(options: Options) -> None:
    require(options.data, "--data needs at least one path.")
    with process_group(options.device) as device:
        cfg, reader, cut, cutter = load_reader(options, options.image_root, device)
        scorer = Scorer(reader, cfg.spelling, cfg.keep_line_breaks, cut, cutter, options.image_root)
        paths = name_sets(options.data)
        sets = {name: scorer.open(path) for name, path in paths.items()}

        results, metrics, details, tables = {}, {}, {}, {}
        for name, (items, unusable) in sets.items():
            warn_of_unknown_characters(name, [item.sample for item in items], reader.alphabet)
            read = scorer.read(items)
            results[name] = [(item.sample, reading) for item, reading in read]
            metrics[name] = score_readings(results[name])
            if options.skip_unreadable:
                metrics[name]["skipped"] = unusable + len(items) - len(read)
            details[name], tables[name] = _by_origin(name, read)
        if is_main():
            marks = training_marks(options.checkpoint)
            trained_on = [
                name
                for name, (items, _) in sets.items()
                if holds_trained_files(
                    paths[name], (i.sample.image for i in items), marks, cfg.data
                )
                or is_source_of(paths[name], cfg.data)
            ]
            publish(metrics, options.json, details, trained_on=trained_on)
            if options.report:
                every = (item for items, _ in sets.values() for item in items)
                crops = {i.sample.image: i.pixels for i in every if i.pixels is not None}
                write_report(options.report, results, metrics, options.report_limit, crops, tables)
            if options.plots:
                for name, some in results.items():
                    draw_errors(some, name, options.plots / f"{name}_errors.png")


def _by_origin(name: str, read: list[tuple[Item, Reading]]) -> tuple[dict[str, float], list[Table]]:
    """The CER of each folder and each page, where there are several. The worst are logged."""
    details, tables = dict[str, float](), list[Table]()
    for by in ("folder", "page"):
        if len(groups := break_down(read, by)) > 1:
            details |= {f"cer_of_{by}:{each}": cer for each, (cer, _) in groups.items()}
            rows = [[each, f"{cer:.3f}", f"{size:,}"] for each, (cer, size) in groups.items()]
            tables.append([[by, "cer", "characters"], *rows])
            shown = format_columns(tables[-1][: _ROWS_SHOWN + 1])
            log.info(f"The {len(rows):,} {by}s of {name}, the worst first:\n{shown}")
    return details, tables


if __name__ == "__main__":
    run_script(lambda: evaluate(parse_flags(Options)))
