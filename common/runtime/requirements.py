"""Exits 0 if this interpreter satisfies a requirements file. launch.sh asks, before installing."""

import sys
from importlib import metadata, util
from pathlib import Path

_BUILDS = {
    "opencv-python-headless": (
        *("opencv-python", "opencv-contrib-python", "opencv-contrib-python-headless"),
    ),
    "onnxruntime": ("onnxruntime-gpu", "onnxruntime-rocm", "onnxruntime-openvino"),
}
"""Other packages that serve for one."""


def _versions(name: str) -> list[str]:
    builds = (name, *_BUILDS.get(name, ()))
    found = (next(iter(metadata.distributions(name=build)), None) for build in builds)
    return [each.version for each in found if each]


def unmet(path: Path) -> list[str]:
    # matplotlib brings it, so where it is absent the answer is no in any case.
    from packaging.requirements import Requirement

    missing = []
    for line in path.read_text(encoding="utf-8-sig").splitlines():
        line = line.partition("#")[0].strip()
        if line.startswith("-r "):
            missing += unmet(path.parent / line[3:].strip())
        elif line:
            wanted = Requirement(line)
            versions = _versions(wanted.name)
            # OpenCV from a system's packages or from source has no record of its version.
            if not versions and wanted.name.startswith("opencv") and util.find_spec("cv2"):
                continue
            if not any(wanted.specifier.contains(each, prereleases=True) for each in versions):
                missing.append(line)
    return missing


if __name__ == "__main__":
    sys.exit(", ".join(unmet(Path(sys.argv[1]))) or 0)
