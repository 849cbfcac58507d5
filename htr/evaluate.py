"""Score a page or line reader on transcribed images."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from dataclasses import dataclass
from pathlib import Path

from common.config import answer_help, parse_flags
from common.errors import require
from common.options import has_list, require_at_least, unless
from common.script import run_script
from common.scripts.outputs import Output, written_through

from .reading_options import ReadingOptions


@dataclass(frozen=True, kw_only=True)
class Options(ReadingOptions):
    """Score a reader on transcribed images. Under torchrun the ranks share the work."""

    OUTPUTS = ReadingOptions.OUTPUTS | {"report": Output((".html", ".htm"), b"<!doctype html>")}

    data: tuple[Path, ...]
    """Folders or lists of images, each with a .txt or .gt.txt beside it."""
    image_root: Path | None = None
    """The folder that the paths in a list start from. By default the list's own."""
    report: Path | None = None
    """Write an HTML page with each image, its differences and the commonest confusions."""
    report_limit: int = 2000
    """The report shows at most this many images of a set, the worst first."""
    plots: Path | None = None
    """Draw each set's error rates and confusions into this folder."""

    def unused(self) -> dict[str, str]:
        unused = unless(has_list(*self.data, self.alphabet), "a list in --data", "image_root")
        return super().unused() | unused | unless(self.report, "--report", "report_limit")


if __name__ == "__main__":
    answer_help(Options)  # before the slow imports

from common.distributed import is_main, process_group
from common.formats.splits import warn_if_trained_on
from common.inference import Inference
from common.results import name_sets
from common.scripts.outputs import publish

from .dataset import warn_of_unknown_characters
from .formats.samples import find_images, open_samples
from .formats.transcripts import Spelling
from .plots import draw_errors
from .predict import build_reader
from .reader import score_readings
from .report import write_report
from .weights import load_trained


def evaluate(options: Options) -> None:
    require(options.data, "--data needs at least one path.")
    require_at_least(options, 0, "report_limit")
    with process_group(options.device) as device:
        trained = load_trained(options.checkpoint, options.cfg)
        inference = Inference.of(options, device)
        reader = build_reader(trained, inference, options.alphabet, options.image_root, options)
        cfg = trained.cfg
        spelling = Spelling(cfg.normalization, cfg.delete_characters)
        reading = (options.image_root, cfg.keep_line_breaks, options.skip_unreadable, spelling)
        paths = name_sets(options.data)
        sets = {name: open_samples(path, *reading) for name, path in paths.items()}

        results, metrics = {}, {}
        for name, samples in sets.items():
            warn_if_trained_on(paths[name], cfg.data)
            warn_of_unknown_characters(name, samples, reader.alphabet)
            results[name] = reader.read_samples(samples)
            metrics[name] = score_readings(results[name])
            if options.skip_unreadable:
                listed = len(find_images(paths[name], options.image_root))
                metrics[name]["skipped"] = listed - len(results[name])
        if is_main():
            publish(metrics, options.json)
            if options.report:
                with written_through(options.report) as report:
                    write_report(report, results, metrics, options.report_limit)
            if options.plots:
                for name, some in results.items():
                    draw_errors(some, name, options.plots / f"{name}_errors.png")


if __name__ == "__main__":
    run_script(lambda: evaluate(parse_flags(Options)))
