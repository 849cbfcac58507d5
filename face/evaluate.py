"""Score a face model on verification or identification."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import json
import os
from dataclasses import dataclass
from pathlib import Path

from common.config import parse_flags
from common.distributed import is_main, process_group
from common.errors import name_some, require
from common.formats.splits import holds_trained_files
from common.inference import Inference
from common.metrics import Metrics, name_sets
from common.options import PrecisionName, unless
from common.script import run_script
from common.scripts.outputs import publish
from common.weights import training_marks

from .formats.onnx_files import OnnxNetwork
from .formats.pairs import PairSet, open_evaluation_sets
from .formats.people import People, open_faces, open_people
from .inference.identification import OpenSet, score_all_pairs
from .inference.options import EmbeddingOptions
from .inference.plots import draw_evaluation
from .metrics import Embedder
from .weights import Trained, load_trained


@dataclass(frozen=True, kw_only=True)
class Options(EmbeddingOptions):
    """Score a face model on sets of pairs or people. Under torchrun the ranks share the work."""

    data: tuple[Path, ...]
    """.bin files, pairs.txt files or their folders, IJB folders, or people to draw pairs from."""
    precision: PrecisionName = "fp32"
    """In float32 the figures repeat. auto is as fast as predict.py."""
    image_root: Path | None = None
    """The folder that holds the people's folders, if a list does not lie in it."""
    plots: Path | None = None
    """Draw the ROC curves and the worst pairs into this folder."""
    all_pairs: bool = False
    """Score every pair of each set of people, and each image as a query against all others."""
    gallery: Path | None = None
    """Identify the people in --data among these. Those that it lacks should be rejected."""
    distractors: Path | None = None
    """Add these faces of other people to the gallery, each as its own entry, as MegaFace does."""

    def unused(self) -> dict[str, str]:
        unused = unless(not self.gallery, "pairs, which --gallery does not score", "plots")
        return unused | unless(self.gallery, "--gallery", "distractors")


def evaluate(options: Options) -> None:
    require(options.data, "--data needs at least one path.")
    require(not (options.all_pairs and options.gallery), "Use either --all-pairs or --gallery.")
    with process_group(options.device) as device:
        trained = load_trained(options.checkpoint, options.cfg, options.colors, options.input_range)
        embed = options.embedder(trained, Inference.of(options, device))
        metrics, pairs, curves = {}, {}, {}
        scored = _open_people(options) if options.gallery or options.all_pairs else {}
        faces = {name: people.faces for name, people in scored.items()}
        if options.gallery:
            metrics = _identify(options, scored, embed)
        elif options.all_pairs:
            for name, people in scored.items():
                metrics[name], pairs[name], curves[name] = score_all_pairs(people, embed, name)
        else:
            sets = open_evaluation_sets(options.data, options.image_root, options.skip_unreadable)
            for name, one in sets.items():
                metrics[name], pairs[name] = one.evaluate(embed)
                faces |= {name: one.faces} if isinstance(one, PairSet) else {}
        if is_main():
            marks = _training_marks(trained, options.checkpoint)
            trained_on = [
                name
                for name, path in name_sets(options.data).items()
                if name in faces
                and holds_trained_files(path, faces[name].sources(), marks, trained.cfg.data)
            ]
            publish(metrics, options.json, trained_on=trained_on)
            if options.plots and pairs:
                draw_evaluation(pairs, options.plots, curves)


def _training_marks(trained: Trained, checkpoint: Path) -> dict | None:
    if isinstance(trained.model, OnnxNetwork):
        return json.loads(trained.model.metadata.get("training_files", "null"))
    return training_marks(checkpoint)


def _identify(options: Options, sets: dict[str, People], embed: Embedder) -> dict[str, Metrics]:
    assert options.gallery
    gallery = open_people(options.gallery, options.image_root)
    enrolled = set(map(os.path.abspath, gallery.faces.files()))
    distractors = (
        open_faces(options.distractors, options.image_root) if options.distractors else None
    )
    if distractors:
        distractors.check_aligned()
        ours = enrolled.union(*(map(os.path.abspath, s.faces.files()) for s in sets.values()))
        shared = ours.intersection(map(os.path.abspath, distractors.files()))
        require(
            not shared,
            f"{name_some(sorted(shared), 3)} is in --distractors too. Give other people's faces.",
        )
    for name, probes in sets.items():
        shared = enrolled.intersection(map(os.path.abspath, probes.faces.files()))
        require(
            not shared,
            f"{name_some(sorted(shared), 3)} is in both --gallery and {name}, and would find "
            "itself. Give them separate photos, or use --all-pairs.",
        )
    known = OpenSet(gallery, embed, distractors)
    return {name: known.score(probes, name) for name, probes in sets.items()}


def _open_people(options: Options) -> dict[str, People]:
    sets = {n: open_people(path, options.image_root) for n, path in name_sets(options.data).items()}
    for people in sets.values():
        people.faces.check_aligned()
    return sets


if __name__ == "__main__":
    run_script(lambda: evaluate(parse_flags(Options)))
