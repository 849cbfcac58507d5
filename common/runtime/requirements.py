"""Exits 0 if this interpreter satisfies a requirements file. launch.sh asks, before installing."""

import sys
from importlib import metadata, util
from pathlib import Path


def unmet(path: Path) -> list[str]:
    # matplotlib brings it, so where it is absent the answer is no in any case.
    from packaging.requirements import Requirement

    missing = []
    for line in path.read_text(encoding="utf-8-sig").splitlines():
        line = line.partition("#")[0].strip()
        if line.startswith("-r "):
            missing += unmet(path.parent / line[3:].strip())
        elif line.startswith("opencv"):  # any of OpenCV's builds serves
            missing += [] if util.find_spec("cv2") else [line]
        elif line:
            wanted = Requirement(line)
            found = next(iter(metadata.distributions(name=wanted.name)), None)
            if not (found and wanted.specifier.contains(found.version, prereleases=True)):
                missing.append(line)
    return missing


if __name__ == "__main__":
    sys.exit(", ".join(unmet(Path(sys.argv[1]))) or 0)
