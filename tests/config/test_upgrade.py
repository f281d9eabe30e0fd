"""Runs that stored model.family=adapter, the old name of model.family=transformers."""

import hashlib
import json

import pytest

import etude
from etude.config.settings import upgrade_settings, with_original_names
from etude.runs.mirror import run_id
from etude.runs.record import read_record
from etude.utils.files import MANIFEST, RECORD_FILE, value_digest

from support import series, train

OLD, NEW = {"model.family": "adapter"}, {"model.family": "transformers"}


def test_only_the_renamed_value_changes():
    assert upgrade_settings(OLD | {"out": "adapter"}, fill=False) == NEW | {"out": "adapter"}
    assert upgrade_settings(OLD)["model.family"] == "transformers"
    assert upgrade_settings({"model.family": "bert"}, fill=False) == {"model.family": "bert"}
    assert with_original_names(NEW) == OLD


def test_the_old_word_is_refused_with_the_new_one(stories):
    with pytest.raises(etude.ConfigError, match=r"renamed.*model\.family=transformers"):
        train(OLD | {"data.train": stories})


def store_the_old_word(run):
    for path in [*run.rglob("config.yaml"), *run.rglob(RECORD_FILE)]:
        before = path.read_bytes()
        after = before.replace(b"family: transformers", b"family: adapter")
        after = after.replace(b'family": "transformers"', b'family": "adapter"')
        assert after != before
        path.write_bytes(after)
        if (manifest := path.parent / MANIFEST).is_file():
            old, new = (hashlib.sha256(content).hexdigest() for content in (before, after))
            manifest.write_text(manifest.read_text().replace(old, new))


@pytest.mark.parametrize("by_config_file", [False, True])
def test_a_run_that_stored_the_old_word_resumes(by_config_file, base, stories):
    settings = {"model.pretrained": base("gpt"), "data.train": stories, "data.seq_len": 32, "log.every": 1}
    settings |= NEW | {"train.steps": 2, "train.batch_size": 2}
    paused = train(settings | {"train.stop_at": 1}, "finetune")
    store_the_old_word(paused.folder)
    stored = json.loads((paused.folder / RECORD_FILE).read_text())
    stored_id = value_digest([stored[key] for key in ("recipe", "typed", "data", "launchers")])[:32]
    assert run_id(read_record(paused.folder)) == stored_id
    assert paused.folder.name.endswith(value_digest([stored[key] for key in ("recipe", "typed", "data")])[:8])

    if by_config_file:
        resumed = train({"train.stop_at": None}, str(paused.folder / "config.yaml"))
    else:
        resumed = train(settings, "finetune")
    assert resumed.folder == paused.folder and len(series(resumed, "train/loss")) == 2
    assert "adapter" in (paused.folder / RECORD_FILE).read_text()  # so it was not begun again
