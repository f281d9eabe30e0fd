"""What a run records beside its metrics: its starts and stops, and the spread of its scores."""

import statistics
import time
from collections import Counter
from pathlib import Path

import pytest
import torch

import etude
from etude.extend import Callback
from etude.runs.record import History
from etude.training.metrics import Jackknife, MetricAccumulator

import task_rows
from support import read_summary, train, write_rows


def events(run="run"):
    return History(Path(run, "etude-history.jsonl")).events()


def outline(run="run"):
    return [(row["event"], row["step"]) for row in events(run) if row["event"] != "warning"]


class Ends(Callback):
    at: int
    abruptly: bool = False

    def after_step(self, run, metrics):
        if run.step == self.at:
            run.warn("Soon over")
            raise (SystemExit if self.abruptly else RuntimeError)("words of the data")


def test_it_tells_of_every_start_and_stop(tiny):
    settings, began = tiny | {"out": "run", "checkpoint.every": 2}, time.time()
    train(settings | {"train.stop_at": 1})
    with pytest.raises(RuntimeError):
        train(settings, callbacks=Ends(at=3))
    with pytest.raises(SystemExit):  # which leaves no more of a record than a kill does
        train(settings, callbacks=Ends(at=6, abruptly=True))
    with Path("run/etude-history.jsonl").open("ab") as file:
        file.write(b'{"event": "torn')
    train(settings)
    assert outline() == [
        *[("started", 0), ("paused", 1), ("started", 1), ("crashed", 3)],
        *[("started", 2), ("killed", 5), ("started", 4), ("finished", 8)],
    ]
    assert [row["text"] for row in events() if row["event"] == "warning"] == ["Soon over"] * 2
    assert all(began - 1 < row["time"] < time.time() + 1 for row in events())
    assert events()[0]["environment"]["torch"] == torch.__version__
    assert b"words of the data" not in Path("run/etude-history.jsonl").read_bytes()


def test_it_tells_of_phases_and_failure_and_is_replaced_with_the_run(tiny):
    train(tiny | {"out": "run", "phases": [{"share": 0.5}, {"share": 0.5}]})
    assert outline() == [("started", 0), ("phase_ended", 4), ("started", 4), ("finished", 8)]
    with pytest.raises(etude.DivergedError):
        train(tiny | {"out": "run", "optim.lr": 1e30, "optim.name": "adamw"}, overwrite=True)
    assert [event for event, _ in outline()] == ["started", "failed"]


def test_the_spread_of_a_mean_is_its_standard_error(monkeypatch):
    means, jackknife = [2.0, 3.5, 1.0, 4.0, 2.5], Jackknife()
    objective = None
    monkeypatch.setattr("etude.training.metrics.compute_metrics", lambda objective, means, tallies: means)
    for count, mean in enumerate(means):
        assert bool(jackknife.spreads(objective)) == (count >= 3)
        jackknife.add(MetricAccumulator({"loss": torch.tensor(10 * mean)}, {}, Counter(loss=10)))
    spread = jackknife.spreads(objective)["loss"]
    assert (spread.stderr, spread.parts) == (pytest.approx(statistics.stdev(means) / 5**0.5), 5)


def test_a_table_sorted_by_label_has_no_wider_spread(tune):
    rows = sorted(task_rows.classify(320, seed=1), key=lambda row: row["label"])
    result = tune("classify", train__steps=2, data__test=write_rows("sorted.jsonl", rows))
    accuracy, spread = result.metrics["test/accuracy"], read_summary(result)["spreads"]["test/accuracy"]
    assert spread["stderr"] == pytest.approx((accuracy * (1 - accuracy) / 320) ** 0.5, rel=0.4)


def test_an_accuracy_s_spread_is_the_binomial_one(tune):
    """With one row in each part, the jackknife is exactly that."""
    result = tune("classify", train__steps=2, train__batch_size=1, data__valid=0.3, eval__max_batches=20)
    accuracy, spread = result.metrics["valid/accuracy"], read_summary(result)["spreads"]["valid/accuracy"]
    assert 0 < accuracy < 1
    assert spread == {"stderr": pytest.approx((accuracy * (1 - accuracy) / 19) ** 0.5), "parts": 20}
