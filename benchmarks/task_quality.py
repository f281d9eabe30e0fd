"""What the defaults of `qa`, `embedder`, `seq2seq` and `transcribe` reach, beside the peers' usual recipes.

A peer gets the rows that Etude trained on, its batch size, precision and number of steps, with the learning
rate and warm-up of the peer's own example. `etude eval` scores the start and both results on the test rows.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import etude
from benchmarks.rows import Row, read_rows, write_rows
from benchmarks.task_side import TRAINERS
from etude.assembly.open_run import RunRequest
from etude.config.recipes import read_recipe
from etude.ops.matmul import cpu_has_bf16

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


class Trial(NamedTuple):
    recipe: str
    model: str | None  # None for a `tera` encoder that is pre-trained on the same recordings
    files: tuple[str, str]  # to train on, and to test on
    task: str
    metric: str
    peer: dict[str, Any] | None  # its arguments
    options: dict[str, Any] = {}  # noqa: RUF012  of `etude eval`, the same for every model


TRIALS = {
    "dialogsum": Trial(
        "seq2seq",
        "google-t5/t5-small",
        ("dialogsum/train.jsonl", "dialogsum/test.jsonl"),
        "answers",
        "rouge_l",
        {"learning_rate": 5e-5},
        {"beams": 4, "max_new_tokens": 128},
    ),
    "squad": Trial(
        "qa",
        _MINILM,
        ("squad/train-slice-v1.1.json", "squad/dev-v1.1.json"),
        "qa",
        "f1",
        {"learning_rate": 3e-5},
    ),
    "triplets": Trial(
        "embedder",
        _MINILM,
        ("nli-triplets/train.jsonl", "nli-triplets/test.jsonl"),
        "retrieval",
        "ndcg_at_10",
        {"learning_rate": 2e-5, "warmup_steps": 0.1},
    ),
    "stsb": Trial(
        "embedder",
        _MINILM,
        ("stsb/train.csv", "stsb/test.csv"),
        "similarity",
        "spearman",
        {"learning_rate": 2e-5, "warmup_steps": 0.1},
    ),
    "whisper": Trial(
        "transcribe",
        "openai/whisper-tiny",
        ("speech/train.csv", "speech/test.csv"),
        "transcripts",
        "wer",
        {"learning_rate": 1e-5, "warmup_steps": 0.1},
        {"language": "en"},
    ),
    "tera": Trial("transcribe", None, ("speech/train.csv", "speech/test.csv"), "transcripts", "wer", None),
}


def with_digits_as_words(table: Path, folder: Path) -> Path:
    rows = (
        {"audio": str(table.parent / row["audio"]), "text": _DIGITS[int(row["label"])]}
        for row in read_rows(table)
    )
    return write_rows(folder / f"{table.stem}.jsonl", rows)


def rows_for_peer(recipe: str, settings: dict[str, Any]) -> list[Row]:
    """Return the rows that a run with these settings trains on, without those that it validates on."""
    records = RunRequest(read_recipe(recipe, settings), False).prepare().corpus.train
    if recipe == "qa":
        answers = (
            {"text": [own.references[0].text], "answer_start": [own.references[0].start]} for own in records
        )
        return [own._asdict() | {"answers": each} for own, each in zip(records, answers, strict=True)]
    if recipe == "seq2seq":
        return [{"dialogue": own.source, "summary": own.targets[0]} for own in records]
    if recipe == "transcribe":
        return [{"audio": str(own.clip.file.content), "text": own.target} for own in records]
    last = ({"negative": own.negatives[0]} if own.score is None else {"score": own.score} for own in records)
    return [
        {"anchor": own.anchor, "positive": own.positives[0]} | each
        for own, each in zip(records, last, strict=True)
    ]


def run_trial(trial: Trial, data: Path, folder: Path, limit: int | None) -> None:
    train, test = (data / name for name in trial.files)
    if trial.recipe == "transcribe":
        train, test = (with_digits_as_words(table.absolute(), folder) for table in (train, test))
    start = trial.model or etude.train("tera", data={"train": train}, out=folder / "tera", quiet=True).folder
    settings = {"model.pretrained": str(start), "data.train": str(train), "out": str(folder / "etude")}
    rows = rows_for_peer(trial.recipe, settings | {"out": str(folder / "unused")})
    run = etude.train(trial.recipe, quiet=True, **settings)
    size = read_recipe(str(run.folder / "config.yaml"), {}).config().train.batch_size
    print(f"  {run.step:,} steps of {size} rows, of {len(rows):,}", flush=True)

    def score(name: str, model: Any) -> None:
        scores = etude.eval(model, trial.task, test, limit=limit, quiet=True, **trial.options)
        print(
            f"  {name}: {trial.metric} {scores[trial.metric]:.4f} ± {scores[f'{trial.metric}_stderr']:.4f}",
            flush=True,
        )

    if trial.model and trial.recipe != "qa":
        score("The start", start)
    else:  # it needs a head, which a run that learns nothing leaves as it was drawn
        untrained = {"train.steps": 1, "optim.lr": 0, "out": str(folder / "untrained")}
        score("The start", etude.train(trial.recipe, quiet=True, **settings | untrained))
    score("Etude", run)
    if trial.peer:
        shape = {
            "output_dir": str(folder / "peer"),
            "max_steps": run.step,
            "per_device_train_batch_size": size,
        }
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        trainer = TRAINERS[trial.recipe](start, rows, shape | quiet | trial.peer | {"bf16": cpu_has_bf16()})
        trainer.train()
        trainer.save_model()
        score("The peer", folder / "peer")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    files = ", ".join(dict.fromkeys(name for trial in TRIALS.values() for name in trial.files))
    parser.add_argument("data", type=Path, metavar="FOLDER", help=f"with {files}")
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--limit", type=int, help="score only so many test rows")
    options = parser.parse_args()
    for name in options.trials:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            run_trial(TRIALS[name], options.data, Path(folder), options.limit)


if __name__ == "__main__":
    main()
