"""Whether a default `gpt` gains from four times its context, and how much of that is only more training."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import etude
from benchmarks.process import machine
from etude.config.schema import DataConfig
from etude.data.text.corpus import TextDatasetBuilder
from etude.evaluation.perplexity import score_perplexity
from etude.model.long_context import lengthened

_TEST_SHARE = 0.02
_GROWTH = 4


def report(title: str, run: Any, files: dict[str, Any], short: int) -> None:
    """Print the loss on the test text, in short windows and in long ones that do not overlap."""
    model, losses = etude.load(run, quiet=True), []
    (text,) = TextDatasetBuilder(DataConfig(**files)).tokenize(model.tokenizer).test.values()
    for window in (short, _GROWTH * short):
        with lengthened(model.network, window):
            loss = score_perplexity(model, text, window, window).metrics["loss"]
        losses.append(f"{loss:.3f} on windows of {window}")
    print(f"{title:36}{', '.join(losses)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file or a folder of long documents")
    files = {"train": parser.parse_args().text, "test": _TEST_SHARE}
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        first = etude.train("gpt", data=files, out=Path(folder, "first"), quiet=True)
        short = first.model.max_tokens
        report("gpt", first, files, short)
        for title, keys in {"its own": {}, "four times the": {"max_positions": _GROWTH * short}}.items():
            model, out = {"pretrained": first.folder, **keys}, Path(folder, title)
            run = etude.train("finetune", model=model, data=files, out=out, quiet=True)
            report(f"finetune at {title} context", run, files, short)


if __name__ == "__main__":
    main()
