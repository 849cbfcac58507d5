"""From a data set as its publisher ships it to the split that the experiments use."""

import difflib
import gzip
import itertools
import re
from collections import defaultdict
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from common.errors import name_some, require
from common.files import atomic_write, copy_file, write_text
from common.formats.folders import is_file, is_folder, read_bytes, require_folder, walk_files
from common.formats.images import open_image, read_image, write_image
from common.results import write_csv
from htr.formats.cropping import Source, find_xml_files, match_images
from htr.formats.samples import find_images
from htr.formats.scans import read_document

from .scripts import run

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
ITEMS = "t-shirt trouser pullover dress coat sandal shirt sneaker bag boot".split()  # noqa: SIM905
SYNSETS = (
    *(1443537, 2165456, 2445715, 2802426, 3000684, 3196217, 3445777, 3642806),
    *(3814639, 3995372, 4118776, 4317175, 4487394, 6874185, 7734744),
)
SDFVD_TEST = {2, 5, 8, 11, 14, 16, 21, 23, 28, 30, 34, 36, 39, 45, 49, 51}
SDFVD_UNUSED = {19, 20, 24, 33} | {10, 40, 41, 42, 43, 50}
"""Those that our copy lacked, and those that show or may show children."""
BRONOD_TEST = ("0006", "0026", "0046", "0066", "0086")
Key = TypeVar("Key")


def _find(data: Path, names: dict[Key, str], suffixes: tuple[str, ...]) -> dict[Key, Path]:
    """The files whose paths end in `names`, at any depth of a folder or an archive."""
    require_folder(data)
    files = {"/".join(Path(f).parts[-2:]): data / f for f in walk_files(data, suffixes)}
    missing = [name for name in names.values() if name not in files]
    require(not missing, f"{data} lacks {name_some(missing)}. See --help for what to download.")
    return {key: files[name] for key, name in names.items()}


def orl(data: Path, out: Path) -> Path:
    """People 1 to 30 train. The others' 450 pairs of one person meet as many of two."""
    if is_folder(data / "train"):
        return data
    names = {(p, n): f"s{p}/{n}.pgm" for p in range(1, 41) for n in range(1, 11)}
    for (person, number), path in _find(data, names, (".pgm",)).items():
        pixels = np.pad(read_image(path, "L"), ((0, 0), (10, 10)), "edge")
        name = f"{'train' if person <= 30 else 'test'}/s{person:02d}/s{person:02d}_{number:04d}.jpg"
        with atomic_write(out / name, sync=False) as file:
            Image.fromarray(pixels).save(file, "JPEG", quality=92)
    pairs = list(itertools.combinations([key for key in names if key[0] > 30], 2))
    pairs = [pairs[index] for index in np.random.default_rng(0).permutation(len(pairs))]
    same = [f"s{a}\t{i}\t{j}\n" for (a, i), (b, j) in pairs if a == b]
    other = [f"s{a}\t{i}\ts{b}\t{j}\n" for (a, i), (b, j) in pairs if a != b]
    folds = (
        row for at in range(0, 450, 45) for kind in (same, other) for row in kind[at : at + 45]
    )
    write_text(out / "test/pairs.txt", "10\t45\n" + "".join(folds))
    return out


def _spellings(name: str) -> set[str]:
    """CFP shortens and turns names: Beyonce, Catherine Zeta, Ziyi Zhang."""
    words = re.findall(r"[^\W_]+", name.lower())
    return {" ".join(words[:2]), f"{words[0]} {words[-1]}", f"{words[-1]} {words[0]}"}


def cfp(data: Path, pairs: Path, out: Path, held_out: int = 50) -> Path:
    """Lists of CFP's people who are in none of LFW's pairs, as train.csv and val.csv."""
    require_folder(data)
    listed = data / "Data/list_name.txt"
    require(is_file(listed), f"{data} lacks Data/list_name.txt. See --help for what to download.")
    in_pairs = {word for word in pairs.read_text("utf-8-sig").split() if not word.isdigit()}
    tested = {one for name in in_pairs for one in (*_spellings(name), name.split("_")[0].lower())}

    def is_tested(name: str) -> bool:  # it misspells them too, and a namesake is a small loss
        return any(difflib.get_close_matches(one, tested, 1, 0.82) for one in _spellings(name))

    names = read_bytes(listed).decode("latin-1").splitlines()
    kept = [f"{n:03d}" for n, name in enumerate(names, 1) if not is_tested(name)]
    photos = [data.resolve() / name for name in sorted(walk_files(data, (".jpg",)))]
    for split, people in (("train", kept[:-held_out]), ("val", kept[-held_out:])):
        rows = [(photo, photo.parts[-3]) for photo in photos if photo.parts[-3] in people]
        write_csv(out / f"{split}.csv", ("path", "label"), rows)
    return out


def read_fashion(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """The images (N, 28, 28) and labels of `train` or `t10k`."""
    paths = [folder / f"{split}-{kind}-ubyte.gz" for kind in ("images-idx3", "labels-idx1")]
    require(
        all(path.is_file() for path in paths),
        f"{folder} lacks Fashion-MNIST. Install Debian's dataset-fashion-mnist, or pass --data.",
    )
    images, labels = (np.frombuffer(gzip.decompress(p.read_bytes()), np.uint8) for p in paths)
    return images[16:].reshape(-1, 28, 28), labels[8:]


def imagenet_sample(data: Path, out: Path) -> Path:
    """The first four photos of each of 15 classes, at a short side of 224."""
    require_folder(data)
    photos = defaultdict(list)
    for name in sorted(walk_files(data, (".jpg", ".jpeg"))):
        if found := re.match(r"n(\d{8})_\d+", Path(name).name):
            photos[int(found[1])].append((found[0], data / name))
    for synset in SYNSETS:
        require(len(photos[synset]) >= 4, f"{data} lacks photos of n{synset:08d}. See --help.")
        for stem, path in photos[synset][:4]:
            image = open_image(path)
            size = [round(side * 224 / min(image.size)) for side in image.size]
            write_image(out / f"n{synset:08d}/{stem}.JPEG", np.array(image.resize(size)))
    return out


def sdfvd(data: Path, out: Path, *flags: object) -> Path:
    """Up to eight crops of each video of 27 training pairs and 16 test pairs."""
    if is_folder(data / "train"):
        return data
    names = {}
    for n in sorted(set(range(1, 54)) - SDFVD_UNUSED):
        split = "test" if n in SDFVD_TEST else "train"
        names[f"{split}/real/v{n}.mp4"] = f"videos_real/v{n}.mp4"
        names[f"{split}/fake/remaker/v{n}_s.mp4"] = f"videos_fake/vs{n}.mp4"
    for name, path in _find(data, names, (".mp4",)).items():
        if not (copy := out / f"videos/{name}").exists():
            with atomic_write(copy) as file:
                file.write(read_bytes(path))
    for split in ("train", "test"):
        paths = ["--data", out / "videos" / split, "--out", out / split]
        run("deepfake/prepare.py", *paths, "--frames", 8, *flags)
    return out


def bronod(data: Path, out: Path) -> Path:
    """A folder with train.txt and val.txt, which list the first 20 lines of each page."""
    if (data / "train.txt").is_file():
        return data
    run("htr/prepare.py", "--data", data, "--out", out / "lines", "--max-height", 32)
    lists, images = defaultdict[str, str](str), sorted(find_images(out / "lines"))
    for page, own in itertools.groupby(images, lambda image: image.stem.rpartition("-")[0]):
        for image in list(own)[:20]:
            lists["val" if page.endswith(BRONOD_TEST) else "train"] += f"{image.relative_to(out)}\n"
    require(len(lists) == 2, f"{data} is not lectaurep-bronod. See --help for what to download.")
    for name, text in lists.items():
        write_text(out / f"{name}.txt", text)
    return out


def pages_by_writer(data: Path) -> dict[str, list[Source]]:
    """Each folder's pages, in the order of their names."""
    writers = defaultdict(list)
    for source in sorted(match_images(find_xml_files(data, None), None, False).sources):
        writers[source.xml_file.parent.name].append(source)
    return writers


def copy_pages(pages: list[Source], out: Path, with_xml: bool) -> Path:
    """The scans with their XML files, or with nothing but each page's text."""
    for xml_file, image, _ in pages:
        folder = out / xml_file.parent.name
        copy_file(image, folder / image.name)
        if with_xml:
            copy_file(xml_file, folder / xml_file.name)
        elif document := read_document(xml_file):
            write_text(folder / f"{image.stem}.txt", "\n".join(one.text for one in document.lines))
    return out
