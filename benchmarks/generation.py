"""Greedy generation, against `transformers`: `python -m benchmarks.generation`."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.process import machine
from benchmarks.turns import Side

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"]
NEW_TOKENS = 64
PROMPTS = [
    "The lighthouse keeper climbed the stairs for the last time, and",
    "In 1905,",
    "A recipe for bread needs only flour, water, salt and yeast. The first step is to",
    "The committee met on Tuesday to discuss",
    "Why is the sky blue? The short answer is that",
    "She opened the letter and",
    "The history of the railway in Europe begins with the mines of the north, where",
    "To sort a list in Python, you can",
]


def compare(model: str, batch_size: int, rounds: int, folder: Path) -> None:
    sides = {
        name: Side("benchmarks.generation_side", name, model, batch_size, rounds + 1, folder / name)
        for name in ("etude", "transformers")
    }
    for _ in range(rounds + 1):  # the first warms up
        for side in sides.values():
            side.step()
    for side in sides.values():
        side.finish()
    tokens = sides["transformers"].turns[0].tokens
    ours, theirs = ([tokens / turn.seconds for turn in side.turns[1:]] for side in sides.values())
    texts = [json.loads((folder / name).read_text(encoding="utf-8")) for name in sides]
    print(
        f"{model}, {batch_size} at a time: {median(ours):.0f} tokens/s against {median(theirs):.0f}, "
        f"{median(a / b for a, b in zip(ours, theirs, strict=True)):.2f}x; "
        f"{sum(a == b for a, b in zip(*texts, strict=True))} of {batch_size} texts equal",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(machine())
    for model in arguments.models:
        for batch_size in (1, len(PROMPTS)):
            with tempfile.TemporaryDirectory() as folder:
                compare(model, batch_size, arguments.rounds, Path(folder))


if __name__ == "__main__":
    main()
