"""Packing folders as people do, with the standard library."""

import io
import json
import random
import tarfile
import zipfile

import pytest


def files_in(folder, prefix=""):
    found = sorted(path for path in folder.rglob("*") if path.is_file())
    return {prefix + path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def packed(files, kind=".tar", compression=zipfile.ZIP_DEFLATED):
    """An archive's bytes, with its members shuffled."""
    names, content = random.Random(0).sample(list(files), len(files)), io.BytesIO()
    if kind == ".zip":
        with zipfile.ZipFile(content, "w", compression) as archive:
            for name in names:
                archive.writestr(name, files[name])
    else:
        with tarfile.open(fileobj=content, mode="w") as archive:
            for name in names:
                (member := tarfile.TarInfo(name)).size = len(files[name])
                archive.addfile(member, io.BytesIO(files[name]))
    return content.getvalue()


def write_archive(path, files, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(packed(files, path.suffix.lower(), **options))
    return path


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def class_tars(folder):
    return {f"{each.name}.tar": packed(files_in(each)) for each in folder.iterdir()}


def write_table(path, images, column, values, names=None):
    pyarrow, parquet = (pytest.importorskip(name) for name in ("pyarrow", "pyarrow.parquet"))
    table = pyarrow.table({"image": [{"bytes": i, "path": "../x"} for i in images], column: values})
    features = {column: {"names": names, "_type": "ClassLabel"}} if names else {}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(table.replace_schema_metadata(metadata), path, row_group_size=3)
    return path
