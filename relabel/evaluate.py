"""Score a classifier on labelled images."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from dataclasses import dataclass
from pathlib import Path

from common.cluster import launched_rank
from common.config import parse_flags
from common.distributed import process_group
from common.errors import require
from common.formats.splits import holds_trained_files
from common.inference import Inference
from common.logs import log
from common.options import PrecisionName, has_list, unless
from common.script import run_script
from common.scripts.fast import speed_up
from common.scripts.options import InferenceOptions
from common.scripts.outputs import publish
from common.weights import training_marks

from .dataset import open_images, open_validation_sets
from .inference.plots import draw_class_accuracies
from .metrics import classify, read_real_labels, require_own_labels
from .weights import load_trained, names_clip, prompts_of


@dataclass(frozen=True, kw_only=True)
class Options(InferenceOptions):
    """Score a classifier. --checkpoint may also be a name: timm/resnet18.a1_in1k, or clip.

    Under torchrun the ranks share the work.
    """

    data: tuple[Path, ...]
    """Folders with a subfolder for each class, flat folders, or lists of `path label` lines."""
    precision: PrecisionName = "fp32"
    """In float32 the figures repeat. auto is as fast as predict.py."""
    label_file: Path | None = None
    """`image label` rows. By default a flat folder's labels.txt or labels.csv."""
    classes: Path | None = None
    """For --checkpoint clip: rows of `class` or `class, description`. By default, --data's."""
    subset: bool = False
    """Choose among each set's own classes only, as ImageNet-A and ImageNet-R are reported."""
    image_root: Path | None = None
    """The folder that the paths in a list start from. By default the list's own."""
    real: Path | None = None
    """ReaL's real.json, with the acceptable classes of each image in the first set."""
    plots: Path | None = None
    """Draw the classes' accuracies into this folder."""

    def unused(self) -> dict[str, str]:
        return unless(has_list(*self.data), "a list in --data", "image_root")


def evaluate(options: Options) -> None:
    require(options.data, "--data needs at least one path.")
    with process_group(options.device) as device:
        own = None
        if names_clip(options.checkpoint) and not options.classes:
            own = open_images(options.data[0], options.image_root, options.label_file).classes
        prompts = prompts_of(options.checkpoint, own, options.classes)
        classifier = load_trained(options.checkpoint, options.cfg, prompts)
        classes, preprocessing = classifier.classes, classifier.preprocessing
        sets = open_validation_sets(
            options.data, classes, preprocessing, options.image_root, options.label_file
        )
        first = next(iter(sets))
        acceptable = read_real_labels(options.real, sets[first].paths) if options.real else None
        if options.real and acceptable:
            require_own_labels(options.real, acceptable, sets[first].labels)
        inference = Inference.of(options, device)
        network = speed_up(classifier.behind_normalisation(device), options.precision, device)
        predictions = {
            name: classify(network, images, inference, options.subset)
            for name, images in sets.items()
        }
    if launched_rank() != 0:
        return

    results = {name: each.metrics() for name, each in predictions.items()}
    if acceptable:
        results[first] |= predictions[first].real(acceptable)
    of_classes = {
        name: {classes.names[c]: value for c, value in each.class_accuracies().items()}
        for name, each in predictions.items()
    }
    details = {n: {f"top1_of_{c}": v for c, v in one.items()} for n, one in of_classes.items()}
    marks, training = training_marks(options.checkpoint), classifier.cfg.data
    trained_on = [
        name
        for path, (name, images) in zip(options.data, sets.items(), strict=True)
        if holds_trained_files(path, images.paths, marks, training)
    ]
    publish(results, options.json, details, trained_on=trained_on)
    for name, accuracies in of_classes.items():
        if options.plots:
            picture = options.plots / (f"{name}_classes.png" if len(sets) > 1 else "classes.png")
            draw_class_accuracies(accuracies, picture)
            log.info(f"Drew {picture}.")


if __name__ == "__main__":
    run_script(lambda: evaluate(parse_flags(Options)))
