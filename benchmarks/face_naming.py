"""The time from a photo to a name, against a plain loop of YuNet and onnxruntime."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from common.cluster import cores_per_rank
from face.predict import load_predictor

from .peers import TEMPLATE, detector

_PEOPLE = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, what in (("lfw", "folder"), ("sface", "ONNX file"), ("detector", "ONNX file")):
        parser.add_argument(name, type=Path, help=f"its {what}")
    job = parser.parse_args(namespace=argparse.Namespace(tuned=False))
    import onnxruntime  # after common, which turns its telemetry off

    asked = sorted(job.lfw.glob("*/*_0002.jpg"))[:_PEOPLE]
    known = [Path(str(photo).replace("_0002", "_0001")) for photo in asked]
    detect, settings = detector(job, None), onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = cores_per_rank(), 3
    session = onnxruntime.InferenceSession(job.sface, settings)

    def embed(file: Path) -> np.ndarray:
        points = detect(photo := np.asarray(cv2.imread(str(file))))[4:].reshape(5, 2)
        matrix = cv2.estimateAffinePartial2D(points, TEMPLATE, ransacReprojThreshold=99)[0]
        blob = cv2.dnn.blobFromImage(cv2.warpAffine(photo, matrix, (112, 112)), swapRB=True)
        (vector,) = session.run(None, {session.get_inputs()[0].name: blob})[0]
        return vector / np.linalg.norm(vector)

    with tempfile.TemporaryDirectory() as folder:
        for photo in known:
            (person := Path(folder, photo.parent.name)).mkdir()
            shutil.copy(photo, person)
        ours = load_predictor(job.sface, gallery=folder, detector=job.detector)
        ours(asked[0])
        gallery = np.stack([embed(photo) for photo in known])
        sides = {
            "plain loop": lambda: [known[(gallery @ embed(p)).argmax()].parent.name for p in asked],
            "ours, one by one": lambda: [ours(photo)["person"] for photo in asked],
            "ours, as a list": lambda: [row["person"] for row in ours(asked)],
        }
        for name, side in sides.items():
            began, names = time.perf_counter(), side()
            each = 1e3 * (time.perf_counter() - began) / len(asked)
            right = sum(one == photo.parent.name for one, photo in zip(names, asked, strict=True))
            print(f"{name}: {each:.1f} ms for a photo, {right} of {len(asked)} named rightly")


if __name__ == "__main__":
    main()
