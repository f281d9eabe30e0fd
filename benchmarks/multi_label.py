"""Default `classify` with several labels a row, beside logistic regression on the model's frozen embeddings.

Both sides choose their thresholds on the validation rows, and the regression its C too.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer

import etude
from benchmarks.process import machine
from etude.tasks.metrics import choose_thresholds, label_histograms

_STRENGTHS = (0.3, 1, 3, 10, 30, 100)


def best_threshold(true: Any, scores: Any) -> float:
    if not true.any():
        return 0.0
    precision, recall, thresholds = metrics.precision_recall_curve(true.ravel(), scores.ravel())
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
    return float(thresholds[f1[:-1].argmax()])


def threshold_rules(true: Any, scores: Any) -> dict[str, Any]:
    """The regression is scored under each, so that no choice of a rule can be held against the comparison."""
    histograms = label_histograms(torch.from_numpy(scores), torch.from_numpy(true))
    return {
        "one threshold": best_threshold(true, scores),
        "a threshold for each label": np.array(list(map(best_threshold, true.T, scores.T))),
        "Etude's thresholds": choose_thresholds(histograms).numpy(),
    }


def f1_scores(true: Any, chosen: Any) -> list[float]:
    return [metrics.f1_score(true, chosen, average=mean, zero_division=0) for mean in ("micro", "macro")]


def print_scores(name: str, true: Any, chosen: Any, precision: float) -> None:
    micro, macro = f1_scores(true, chosen)
    print(f"{name}: micro F1 {micro:.3f}, macro F1 {macro:.3f}, average precision {precision:.3f}")


def regression(model: str, texts: dict[str, list[str]], true: dict[str, Any], scored: str) -> None:
    encoder = SentenceTransformer(model)
    vectors = {split: encoder.encode(own) for split, own in texts.items()}
    fits, quality = {}, dict[str, list[tuple[float, float, Any]]]()
    for strength in _STRENGTHS:
        fits[strength] = OneVsRestClassifier(LogisticRegression(C=strength, max_iter=1000))
        scores = fits[strength].fit(vectors["train"], true["train"]).decision_function(vectors["dev"])
        for rule, thresholds in threshold_rules(true["dev"], scores).items():
            f1 = f1_scores(true["dev"], scores >= thresholds)
            quality.setdefault(rule, []).append((sum(f1), strength, thresholds))
    for rule, trials in quality.items():
        _, strength, thresholds = max(trials, key=lambda trial: trial[0])
        scores = fits[strength].decision_function(vectors[scored])
        present = true[scored].any(axis=0)
        precision = metrics.average_precision_score(true[scored][:, present], scores[:, present])
        name = f"Logistic regression, C={strength}, {rule}"
        print_scores(name, true[scored], scores >= thresholds, precision)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds train.jsonl, dev.jsonl and test.jsonl: text, labels")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--score", default="test", choices=["dev", "test"], help="dev leaves the test unread")
    parser.add_argument("--out", type=Path, help="keep the run here")
    arguments = parser.parse_args()
    print(machine(), flush=True)
    files = {split: arguments.data / f"{split}.jsonl" for split in ("train", "dev", arguments.score)}
    rows = {split: list(map(json.loads, path.read_bytes().splitlines())) for split, path in files.items()}
    binarizer = MultiLabelBinarizer().fit(row["labels"] for row in rows["train"])
    true = {split: binarizer.transform(row["labels"] for row in own) for split, own in rows.items()}
    texts = {split: [row["text"] for row in own] for split, own in rows.items()}
    with tempfile.TemporaryDirectory() as folder:
        started = time.monotonic()
        run = etude.train(
            "classify",
            model={"pretrained": arguments.model},
            data={"train": files["train"], "valid": files["dev"]},
            out=arguments.out or Path(folder) / "run",
            quiet=True,
        )
        print(f"Trained in {time.monotonic() - started:.0f} s; best at step {run.best_step} of {run.step}")
        found = etude.eval(run, "classify", files[arguments.score], quiet=True)
        answers = etude.predict(run, files[arguments.score], quiet=True)
    chosen = binarizer.transform(answer["prediction"] for answer in answers)
    print_scores("Etude", true[arguments.score], chosen, found["average_precision"])
    regression(arguments.model, texts, true, arguments.score)


if __name__ == "__main__":
    main()
