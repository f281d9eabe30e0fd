"""What the task recipes reach with their defaults: `python -m benchmarks.tasks FOLDER`."""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import mean
from typing import Any

import etude
from benchmarks.process import machine
from etude.model.layout import Layout

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DECODER = "HuggingFaceTB/SmolLM2-135M"
_WORDS = "apple river stone cloud tiger piano garden window yellow market silver forest candle bridge rocket"
_UNSEEN_WORDS = "lemon castle engine pillow desert monkey button ocean"


def train_timed(recipe: str, out: Path, **settings: Any) -> Any:
    started = time.perf_counter()
    run = etude.train(recipe, out=out, quiet=True, **settings)
    print(
        f"  {run.step} steps in {time.perf_counter() - started:.0f} s, the best at {run.best_step}: ", end=""
    )
    return run


def classify(train: Path, test: Path, folder: Path) -> None:
    scores = []
    for seed in range(3):
        data = {"train": train, "test": test}
        run = train_timed("classify", folder / str(seed), seed=seed, model={"pretrained": ENCODER}, data=data)
        scores.append((run.metrics["test/accuracy"], run.metrics["test/macro_f1"]))
        print("accuracy {:.2%}, macro F1 {:.2%}".format(*scores[-1]), flush=True)
    print("  Mean: accuracy {:.2%}, macro F1 {:.2%}".format(*map(mean, zip(*scores, strict=True))))


def tag(train: Path, test: Path, folder: Path) -> None:
    import transformers
    from seqeval.metrics import f1_score

    run = train_timed(
        "tag", folder / "run", model={"pretrained": ENCODER}, data={"train": train, "test": test}
    )
    ours = etude.eval(run, "tag", test, output=folder / "tags.jsonl", quiet=True)["f1"]
    rows = [json.loads(line) for line in (folder / "tags.jsonl").read_text(encoding="utf-8").splitlines()]
    theirs = f1_score(*([row[name] for row in rows] for name in ("tags", "predicted_tags")))
    print(f"F1 {run.metrics['test/f1']:.6f} in the run, {ours:.6f} by eval, {theirs:.6f} by seqeval")
    texts = [" ".join(row["tokens"]) for row in rows]
    pipeline = transformers.pipeline(
        "token-classification", str(run.folder / "model"), aggregation_strategy="first"
    )
    same = sum(
        [(span["start"], span["end"], span["label"]) for span in answer["prediction"]]
        == [(span["start"], span["end"], span["entity_group"]) for span in spans]
        for answer, spans in zip(etude.load(run, quiet=True).predict(texts), pipeline(texts), strict=True)
    )
    print(f"  The pipeline gives the same spans for {same} of {len(texts)} sentences")


def swaps(words: str, count: int) -> list[dict[str, str]]:
    """A made-up format: the two words come back in the other order, in brackets."""
    draw = random.Random(0)
    pairs = draw.sample([(a, b) for a in words.split() for b in words.split() if a != b], count)
    return [{"prompt": f"zib {a} {b} =>", "completion": f" [ {b} | {a} ]"} for a, b in pairs]


def instruct(folder: Path) -> None:
    import peft
    import torch
    import transformers

    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in swaps(_WORDS, 200)))
    model, data = {"pretrained": DECODER, "lora": {"rank": 8}}, {"train": folder / "rows.jsonl"}
    run, rows = train_timed("instruct", folder / "run", model=model, data=data), swaps(_UNSEEN_WORDS, 50)
    for name, source in (("after", run), ("before", DECODER)):
        answers = etude.generate(
            source, [row["prompt"] for row in rows], temperature=0, max_new_tokens=30, quiet=True
        )
        right = sum(answer == row["completion"] for answer, row in zip(answers, rows, strict=True))
        print(
            f"{right} of {len(rows)} prompts with unseen words answered exactly and ended, {name} training",
            end="; ",
        )
    ours = etude.load(run, device="cpu", quiet=True)
    ids = torch.tensor(ours.tokenizer.encode("".join(rows[0].values())))
    base = transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype="float32")
    theirs = peft.PeftModel.from_pretrained(base, run.folder / "adapter")(ids[None]).logits[0]
    worst = (ours.language_model.logits(ids, Layout.of([len(ids)], causal=True)) - theirs).abs().max().item()
    print(f"peft's logits differ by at most {worst:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds sst2/, trec/ and wnut17/")
    parser.add_argument("jobs", nargs="*", default=["sst2", "trec", "wnut17", "instruct"])
    arguments = parser.parse_args()
    files = {
        "sst2": (classify, "train.tsv", "dev.tsv"),
        "trec": (classify, "train.csv", "test.csv"),
        "wnut17": (tag, "train.conll", "dev.conll"),
        "instruct": (instruct,),
    }
    print(machine())
    for name in arguments.jobs:
        job, *names = files[name]
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            job(*(arguments.data / name / file for file in names), Path(folder))


if __name__ == "__main__":
    main()
