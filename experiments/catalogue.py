"""List the experiments. Each script's docstring has its question, its time and its data."""

import argparse
import ast
from pathlib import Path


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("./launch.sh experiment NAME --data DOWNLOAD\n\nTimes are for one core of an AMD EPYC.")
    for script in sorted(Path(__file__).parent.glob("*.py")):
        question, *rest = (
            ast.get_docstring(ast.parse(script.read_bytes())) or ""
        ).splitlines() or [""]
        if facts := [line for line in rest if line.startswith(("Time: ", "Data: "))]:
            print(f"\n{script.stem}", question, *facts, sep="\n    ")


if __name__ == "__main__":
    main()
