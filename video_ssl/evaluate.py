"""Score video features by retrieval, clustering and a linear probe."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt

from common.config import parse_flags
from common.distributed import is_main, process_group
from common.errors import require
from common.formats.splits import holds_trained_files
from common.inference import Inference
from common.logs import log
from common.metrics import Metrics, name_sets
from common.options import PrecisionName, has_list, unless
from common.script import run_script
from common.scripts.options import InferenceOptions
from common.scripts.outputs import publish
from common.weights import training_marks

from .dataset import views_of
from .formats.catalogue import Catalogue, refuse_shared_sources
from .formats.encoders import names_encoder
from .formats.prepared import find_flow
from .formats.selection import TESTING, TRAINING, Selection
from .inference.classifiers import class_logits, mean_of_classifiers, probe_logits
from .inference.leaks import holds_trained_videos
from .inference.plots import draw_neighbours, draw_recalls
from .inference.windows import speed_up_backbones
from .metrics import Features, classification, extract, score_features
from .model import Classifier, VideoNetwork
from .options import Modality, Split, VideoConfig
from .weights import Trained, choose_modality, load_flow_classifier, load_trained, training_runs


@dataclass(frozen=True, kw_only=True)
class Options(InferenceOptions):
    """Score a model. --checkpoint may also be torchvision's r2plus1d_18 or s3d, or their file,
    or an image encoder as clip or timm/NAME. Under torchrun the ranks share the videos.
    """

    data: tuple[Path, ...]
    """One or more sets of videos: folders or lists."""
    precision: PrecisionName = "fp32"
    """In float32 the figures repeat. auto is as fast as predict.py."""
    split: Split | None = None
    """The split of each set to score. By default test, or val if only that has labels."""
    gallery: Path | None = None
    """The videos to search, and to fit the probe on. By default each set's train split."""
    flow_checkpoint: Path | None = None
    """A fine-tuned classifier of the second view, to average with RGB's in --checkpoint."""
    fold: PositiveInt | None = None
    """Which of UCF101's or HMDB51's three splits. By default the one that was trained on."""
    split_files: Path | None = None
    """The folder of the data set's split files, if they are not in the data's."""
    video_root: Path | None = None
    """The folder of a list's videos. By default the list's own, or the one above."""
    modality: Modality | None = None
    """Score only this view. By default both, unless one is flow and the videos have none."""
    clips: Annotated[int, Field(ge=2)] | None = None
    """Evenly spaced clips of each video. By default 10; an image encoder takes 4 to 32 frames."""
    crops: PositiveInt | None = None
    """Crops of each clip. By default 3 for a classifier and for the probe, and else 1."""
    probe: bool = False
    """Also fit a linear classifier to the gallery's features."""
    probe_penalty: NonNegativeFloat = 1.0
    """The weight of the probe's L2 penalty: 1 / C in scikit-learn."""
    plots: Path | None = None
    """Draw the recalls, and some videos beside their nearest, into this folder."""
    batch_size: int = 2
    """Videos in one pass, on each rank."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.data, "--data needs at least one path.")

    def unused(self) -> dict[str, str]:
        return {
            **unless(names_encoder(self.checkpoint), "an image encoder", "cfg"),
            **unless(has_list(*self.data, self.gallery), "a list in --data", "video_root"),
            **unless(self.probe, "--probe", "probe_penalty"),
        }


@dataclass(frozen=True)
class Evaluator:
    trained: Trained
    runs: Sequence[VideoConfig]
    """Those that made the model."""
    inference: Inference
    options: Options

    def __post_init__(self) -> None:
        speed_up_backbones(self.trained.model, self.options.precision, self.inference.device)

    @property
    def _searches_gallery(self) -> bool:
        """False if only the probe has asked for one."""
        return bool(self.options.gallery or not self.trained.classes)

    def open(self, selection: Selection, path: Path) -> tuple[Catalogue, Catalogue | None]:
        """The videos to score and those to search, checked before any is read."""
        videos, gallery = selection.open(path, self.options.split, TESTING), None
        probes, gallery_path = self.options.probe, self.options.gallery
        wants_gallery = videos.classes and (probes or not self.trained.classes)
        if gallery_path or (wants_gallery and selection.has_training_part(path)):
            gallery = selection.open(gallery_path or path, None, TRAINING)
            gallery.labels_among(gallery.classes, "itself")
            videos.labels_among(gallery.classes, "the gallery")
        if self.trained.classes:
            videos.labels_among(self.trained.classes, "the model")
        if probes:
            require(gallery, f"--probe needs labelled videos apart from {path}. Pass --gallery.")
            refuse_shared_sources(gallery or videos, videos)
        log.info(f"Scoring {videos.describe()}.")
        searched = gallery.describe() if gallery and self._searches_gallery else None
        log.info(f"Searching {searched or 'those of other sources'}.")

        if "flow" in self._modalities():
            if all(find_flow(each.root)[0] for each in (videos, gallery or videos)):
                fix, flow = "pass --modality rgb", self.trained.flow
                return videos.with_flow(fix, flow), gallery.with_flow(
                    fix, flow
                ) if gallery else None
            alone = self._modalities() == ("flow",)
            log.info(f"There is no stored flow, so {'it is computed' if alone else 'RGB is used'}.")
        return videos, gallery

    @torch.no_grad()
    def score(
        self, videos: Catalogue, gallery: Catalogue | None
    ) -> tuple[Metrics, Features, Features]:
        """The metrics, and the features of the videos and of what was searched."""
        model, cfg, flow, classes, *_ = self.trained
        device, options = self.inference.device, self.options
        clips, crops = self.trained.clips(options.clips), options.crops or (3 if classes else 1)
        wanted = self._modalities()
        modalities = [name for name in wanted if name != "flow" or videos.flow_files] or wanted
        views = views_of(cfg, modalities, clips, crops, flow)
        queries = extract(model, videos, views, self.inference)
        searched = None
        if gallery and self._searches_gallery:
            searched = extract(model, gallery, views, self.inference, ends=False)

        metrics: Metrics = {}
        if isinstance(model, Classifier):
            labels = queries.videos.labels_among(classes, "the model")
            metrics |= classification(class_logits(model, queries), labels)
        if gallery and options.probe:
            probe_crops, known, unseen = options.crops or 3, searched, queries
            if probe_crops != crops or not known:  # the other figures must not change with it
                own = views_of(cfg, modalities[:1], clips, probe_crops, flow)
                known, unseen = (
                    extract(model, v, own, self.inference, ends=False) for v in (gallery, videos)
                )
            logits = probe_logits(
                known.means[0].to(device),
                torch.from_numpy(known.videos.labels).to(device),
                len(gallery.classes),
                unseen.means[0].to(device),
                options.probe_penalty,
            )
            labels = unseen.videos.labels_among(gallery.classes, "the gallery")
            metrics |= {f"probe_{k}": v for k, v in classification(logits, labels).items()}
            metrics["probe_crops"] = probe_crops
        metrics |= score_features(model, queries, searched, device)
        metrics |= ({"clips": clips} if clips else {}) | {"crops": crops}
        if skipped := len(videos) - len(queries.videos):
            metrics["skipped"] = skipped
        return metrics, queries, searched or queries

    def _modalities(self) -> tuple[str, ...]:
        return (self.options.modality,) if self.options.modality else self.trained.model.modalities


def evaluate(options: Options) -> None:
    with process_group(options.device) as device:
        trained = load_trained(options.checkpoint, options.cfg)
        runs = training_runs(options.checkpoint)
        choose_modality(trained, options.modality, options.checkpoint)
        fold = options.fold or (runs[-1].fold if runs else 1)
        selection = Selection(
            fold, options.split_files, options.video_root, options.skip_unreadable
        )
        inference = Inference.of(options, device)
        of_flow = None
        if second := options.flow_checkpoint:
            require(not options.modality, "--flow-checkpoint scores both. Drop --modality.")
            classifier = load_flow_classifier(second, trained)
            only_classes = dataclasses.replace(options, probe=False, gallery=None)
            of_flow = Evaluator(classifier, training_runs(second), inference, only_classes)

        sets, trained_on, marks = {}, [], training_marks(options.checkpoint)
        for name, path in name_sets(options.data).items():
            fitting = trained
            if trained.classes and not runs:
                fitting = _for_classes(trained, selection, path, options.split)
            evaluator = Evaluator(fitting, runs, inference, options)
            with_flow = of_flow and of_flow.open(selection, path)[0]
            sets[name] = evaluator, (opened := evaluator.open(selection, path)), with_flow
            every_run, videos = [*runs, *(of_flow.runs if of_flow else ())], opened[0]
            files = map(videos.path, range(len(videos)))
            if holds_trained_videos(every_run, path, videos, selection) or holds_trained_files(
                path, files, marks, None
            ):
                trained_on.append(name)
        results = {}
        for name, (evaluator, opened, with_flow) in sets.items():
            results[name], queries, searched = evaluator.score(*opened)
            if of_flow and with_flow:
                flow = of_flow.score(with_flow, None)[1]
                results[name] |= _score_both(trained, queries, of_flow.trained, flow)
            if options.plots and is_main():
                draw_neighbours(queries, searched, options.plots / f"{name}_neighbours.png")
        if is_main():
            publish(results, options.json, trained_on=trained_on)
            if options.plots:
                draw_recalls(results, options.plots / "recall.png")


def _for_classes(
    published: Trained, selection: Selection, path: Path, split: str | None
) -> Trained:
    """On other classes than Kinetics's, torchvision's classifier serves as a backbone."""
    classes = selection.open(path, split, TESTING).classes
    if classes and {name.lower() for name in classes} <= set(map(str.lower, published.classes)):
        return published
    log.info(f"{path} has other classes than these weights, so only their features are scored.")
    backbones: Any = published.model.backbones
    return published._replace(model=VideoNetwork(backbones).eval(), classes=[])


def _score_both(rgb: Trained, of_rgb: Features, flow: Trained, of_flow: Features) -> Metrics:
    logits = class_logits(flow.model, of_flow)
    both = mean_of_classifiers(rgb.model, of_rgb, flow.model, of_flow).log()
    labels = of_flow.videos.labels_among(flow.classes, "the model")
    return {
        f"{prefix}_{name}": classification(scores, labels)[name]
        for prefix, scores in ((flow.model.modalities[0], logits), ("both", both))
        for name in ("top1", "top5")
    }


if __name__ == "__main__":
    run_script(lambda: evaluate(parse_flags(Options)))
