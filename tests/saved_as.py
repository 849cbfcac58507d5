"""The ways in which people save a table."""

import pytest


def _table(separator=" ", newline="\n", before="", after="", quote="", header=False, gap=False):
    def write(path, rows, column_names):
        rows = [column_names, *rows] if header else rows
        lines = [separator.join(f"{quote}{field}{quote}" for field in row) + after for row in rows]
        text = before + (newline * (1 + gap)).join(lines) + newline
        path.write_bytes(text.encode())
        return path

    return write


WAYS = {
    "clean": _table(),
    "bom": _table(before="\ufeff"),
    "crlf": _table(newline="\r\n"),
    "cr": _table(newline="\r"),
    "blank rows": _table(before="\n \n", gap=True),
    "tabs": _table("\t"),
    "commas": _table(","),
    "commas and spaces": _table(", "),
    "semicolons": _table(";"),
    "aligned": _table("    ", after="  "),
    "quoted": _table(",", quote='"'),
    "header": _table("\t", header=True),
    "title and comment": _table(",", before="My faces\n# made in 2024\n", header=True),
    "spreadsheet": _table(";", "\r\n", before="\ufeff;;\r\n", after=";;", header=True),
}

every_way = pytest.mark.parametrize("save", WAYS.values(), ids=WAYS)
