"""Time to quality: Etude's whole command, from a cold cache, against the steps of the classic character
recipe. The first 90% of each file is trained on; the rest is only the test."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.process import machine, measure

_CLASSIC = "classic"
_RECIPES = [str(Path(__file__).with_name(f"shakespeare-{name}.yaml")) for name in ("fast", "best")]


class Result(NamedTuple):
    bits_per_byte: float
    seconds: float


def split(text: Path, train: Path, test: Path) -> None:
    for folder in (train, test):
        folder.mkdir()
    for path in sorted(text.glob("*.txt")) if text.is_dir() else [text]:
        content = path.read_text(encoding="utf-8-sig")
        cut = int(0.9 * len(content))
        (train / f"{path.stem}.txt").write_text(content[:cut], encoding="utf-8")
        (test / f"{path.stem}.txt").write_text(content[cut:], encoding="utf-8")


def run(recipe: str, train: Path, test: Path, seed: int) -> Result:
    if recipe == _CLASSIC:
        return Result(**json.loads(measure("-m", "benchmarks.classic_side", train, test).stdout))
    with tempfile.TemporaryDirectory() as folder:
        words = f"data.train={train}", f"data.test={test}", f"data.cache={folder}/cache", f"out={folder}/run"
        seconds = measure("-m", "etude", "train", recipe, *words, f"seed={seed}").seconds
        summary = json.loads(Path(folder, "run", "summary.json").read_text(encoding="utf-8"))
    return Result(summary["test/bits_per_byte"], seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file, or a folder of .txt files")
    parser.add_argument("recipes", nargs="*", default=_RECIPES, help="default: the two for Tiny Shakespeare")
    parser.add_argument("--rounds", type=int, default=3, help="Etude takes the round's number as its seed")
    arguments = parser.parse_args()
    print(machine(), flush=True)
    results: dict[str, list[Result]] = {recipe: [] for recipe in (_CLASSIC, *arguments.recipes)}
    with tempfile.TemporaryDirectory() as folder:
        train, test = Path(folder, "train"), Path(folder, "test")
        split(arguments.text, train, test)
        for seed in range(arguments.rounds):
            for recipe, own in results.items():
                own.append(run(recipe, train, test, seed))
                print(f"  {Path(recipe).stem:18}{_format_result(own[-1])}", flush=True)
    print(f"Medians of {arguments.rounds}")
    for recipe, own in results.items():
        ratio = median(a.seconds / b.seconds for a, b in zip(own, results[_CLASSIC], strict=True))
        middle = Result(*map(median, zip(*own, strict=True)))
        print(f"  {Path(recipe).stem:18}{_format_result(middle)}, {ratio:.3f}x the classic time")


def _format_result(result: Result) -> str:
    return f"{result.bits_per_byte:.3f} bits per byte in {result.seconds:.1f} s"


if __name__ == "__main__":
    main()
