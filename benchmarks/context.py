"""Whether `glm` uses the text after a blank, and `xl` the text before a segment."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import etude
from benchmarks.process import machine
from etude.config.schema import DataConfig
from etude.data.text.corpus import TextDatasetBuilder
from etude.data.text.masking import Span, TokenRow
from etude.evaluation.likelihood import KeyedRow, score_token_rows
from etude.evaluation.perplexity import iter_documents
from etude.evaluation.result import mean_with_stderr

_TEST_SHARE = 0.02
_BLOCK = 1024  # tokens; the losses of neighbours are not independent
_PROMPTS = (
    "He opened the [MASK] and went out into the street.",
    "“I do not know,” [MASK] Elizabeth.",
    "She had never [MASK] him before.",
    "It was a [MASK] night, and the wind [MASK] the trees.",
    "The old man looked at",
)


def train_and_load(recipe: str, data: Path, out: Path, **settings: Any) -> tuple[Any, list[Any]]:
    """Return the model, and the documents that no training or choice of a checkpoint has seen."""
    files, started = {"train": data, "test": _TEST_SHARE}, time.perf_counter()
    run = etude.train(recipe, data=files, out=out, quiet=True, **settings)
    print(f"  {recipe} {settings}: {run.step} steps in {time.perf_counter() - started:.0f} s", flush=True)
    model = etude.load(run, quiet=True)
    (view,) = TextDatasetBuilder(DataConfig(**files)).tokenize(model.tokenizer).test.values()
    return model, [ids.astype(np.int64) for ids in iter_documents(view, model.tokenizer.end_id)]


def losses(model: Any, documents: list[list[TokenRow]]) -> list[Any]:
    """Return the losses of each row's targets, in order."""
    pieces = [
        [KeyedRow((document, index), row, len(row.inputs)) for index, row in enumerate(rows)]
        for document, rows in enumerate(documents)
    ]
    scored = score_token_rows(model.network, pieces, model.network.architecture.memory)
    return [each.losses for each in sorted(scored, key=lambda each: each.key)]


def compare(what: str, **sides: Any) -> None:
    (first, better), (second, worse) = sides.items()
    gap = mean_with_stderr("gap", np.subtract(worse, better).tolist())
    print(
        f"  {np.mean(better):.3f} {first}, {np.mean(worse):.3f} {second}: a gap of {gap['gap']:.3f} "
        f"± {gap['gap_stderr']:.3f} nats a token, over {len(better)} {what}".replace("_", " ")
    )


def glm(data: Path, folder: Path, steps: int) -> None:
    """Each passage gets one blank of one to five tokens in its middle. Its end mark is not scored."""
    model, documents = train_and_load("glm", data, folder / "glm", train={"steps": steps})
    size, marks, random = model.max_tokens, model.marks, np.random.default_rng(0)
    passages = [ids[at : at + size] for ids in documents for at in range(0, len(ids) - size, size)]
    ends = size // 2 + random.integers(1, 6, len(passages))

    def blank_losses(shift: int) -> list[float]:
        rows = []
        for index, (own, end) in enumerate(zip(passages, ends, strict=True)):
            sample = np.array([marks.start, *own[:end], *passages[index - shift][end:], marks.end])
            rows.append(marks.build_row(sample, [Span(1 + size // 2, 1 + end)], "short"))
        return [each[:-1].mean() for each in losses(model, [[row] for row in rows])]

    compare("blanks", with_the_true_ending=blank_losses(0), with_another=blank_losses(len(passages) // 2))
    for prompt, text in zip(
        _PROMPTS, model.generate(_PROMPTS, temperature=0, max_new_tokens=12), strict=True
    ):
        print(f"  {prompt!r} -> {text!r}")


def xl(data: Path, folder: Path) -> None:
    blocks = {}
    for name, settings in (("with_memory", {}), ("without", {"model": {"memory": 0}})):
        model, documents = train_and_load("xl", data, folder / name, **settings)
        size, texts = model.max_tokens, [np.append(model.tokenizer.start_id, ids) for ids in documents]
        rows = [
            [
                TokenRow(ids[:-1][at : at + size], ids[1:][at : at + size])
                for at in range(0, len(ids) - 1, size)
            ]
            for ids in texts
        ]
        each = np.concatenate(losses(model, rows))
        blocks[name] = each[: len(each) // _BLOCK * _BLOCK].reshape(-1, _BLOCK).mean(axis=1)
    compare(f"blocks of {_BLOCK} tokens", **blocks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of text")
    parser.add_argument("recipes", nargs="*", default=["glm", "xl"])
    parser.add_argument("--steps", type=int, default=2600, help="of glm")
    parser.add_argument("--out", type=Path, help="keep the runs here")
    arguments = parser.parse_args()
    print(machine(), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        if "glm" in arguments.recipes:
            glm(arguments.data, arguments.out or Path(scratch), arguments.steps)
        if "xl" in arguments.recipes:
            xl(arguments.data, arguments.out or Path(scratch))


if __name__ == "__main__":
    main()
