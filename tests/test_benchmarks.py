"""The speed benchmark's own fairness: what its sides import and read, and whether wrong outputs show."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pytest

from benchmarks import agreement, job, rows

ROOT = Path(__file__).parents[1]


def python(*words):
    ended = subprocess.run([sys.executable, *words], cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def test_the_parent_loads_neither_etude_nor_torch():
    """Its sides would inherit their settings, and their peak memory."""
    assert not {"etude", "torch"} & set(
        python("-c", "import sys, benchmarks.speed; print(*sys.modules)").split()
    )


@pytest.fixture
def outs(tmp_path):
    folders = tmp_path / "ours", tmp_path / "theirs"
    for folder in folders:
        folder.mkdir()
    return folders


def test_texts_that_differ_are_counted(outs):
    for out, texts in zip(outs, ("abc", "abd"), strict=True):
        rows.write_rows(out / job.RESULTS, ({"text": text} for text in texts))
    assert agreement.texts(*outs) == "2 of 3 texts equal"


@pytest.mark.parametrize(
    ("ids", "equal"), [([3, 50256, 1, 2, 50256], 2), ([1, 50256, 2, 3, 50256], 0), ([1, 2, 50256], 1)]
)
def test_token_ids_must_be_equal_document_by_document(outs, ids, equal):
    np.array(ids, np.uint16).tofile(outs[0] / "tokens.bin")
    (outs[0] / "tokens.idx").touch()
    table = pyarrow.table({"input_ids": [[1, 2], [3]]})
    with pyarrow.ipc.new_stream(outs[1] / job.TOKENS, table.schema) as stream:
        stream.write(table)
    assert agreement.token_ids(*outs) == f"{equal} of 2 documents' token ids equal"


def test_a_seed_picks_the_rows_of_a_data_set(tmp_path):
    (tmp_path / "sst2").mkdir()
    sentences = [f'"review {number}' for number in range(50)]
    lines = ["sentence\tlabel", *(f"{sentence}\t0" for sentence in sentences)]
    (tmp_path / "sst2" / "train.tsv").write_text("\n".join(lines), encoding="utf-8")
    first, again, other = (
        [row["text"] for row in rows.Sampler(tmp_path, seed).texts(rows.REVIEWS, 50)] for seed in (0, 0, 1)
    )
    assert first == again != other
    assert sorted(first) == sorted(sentences)
    with pytest.raises(SystemExit, match=r"has no stsb/\*\.csv"):
        list(rows.Sampler(tmp_path).texts(rows.SENTENCES, 1))


@pytest.mark.slow
def test_the_llama_workloads_agree_with_their_peers_without_a_network(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    options = ["--tiny", "--size=small", "--rounds=1", "--steps=1"]
    printed = python("-m", "benchmarks.speed", "llama-lora", "llama-generate", *options)
    ours, theirs = map(float, re.search(r"first loss (\S+) against (\S+)", printed).groups())
    assert ours == pytest.approx(theirs, abs=2e-4)
    assert "1 of 1 texts equal" in printed
