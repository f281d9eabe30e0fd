"""Where notes and warnings go, whatever the user's program has done with `logging` and with threads."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import pytest

import etude
from etude.api import open_display
from etude.data.text.tokenizer import train_byte_level_bpe, train_wordpiece
from etude.errors import PausedEarly
from etude.extend import Callback
from etude.utils.logging import MessageHandler, cancellable, logger, report_progress, silenced

import task_rows


@pytest.fixture
def listen():
    """Add a user's handler to a logger, and return the list of messages that it gets."""
    added = []

    def listen(name):
        messages = []
        added.append((logging.getLogger(name), MessageHandler(messages.append)))
        logging.getLogger(name).addHandler(added[-1][1])
        return messages

    yield listen
    for owner, handler in added:
        owner.removeHandler(handler)


def test_a_record_has_no_credentials_and_is_shown_once(listen, capsys):
    root, own = listen(None), listen("etude")
    with open_display(quiet=False):
        logger.warning("100%% of %s failed", "s3://key:a-secret@bucket/rows.csv")
        with silenced():
            logger.warning("repeated work")
    assert (root, own) == ([], ["100% of s3://bucket/rows.csv failed"])
    assert capsys.readouterr().err == f"Warning: {own[0]}\n"


def test_a_program_that_disables_logging_still_sees_warnings(monkeypatch, capsys):
    monkeypatch.setattr(logging.getLogger("etude"), "disabled", True)  # as `dictConfig` does by default
    with open_display(quiet=False):
        logger.warning("mind this")
    assert "mind this" in capsys.readouterr().err


def test_commands_in_two_threads_keep_their_own_output(capsys):
    both_began = threading.Barrier(2)

    def command(quiet):
        with open_display(quiet):
            both_began.wait(30)
            logger.info(f"quiet={quiet}")
            both_began.wait(30)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(command, (True, False)))
    assert capsys.readouterr().err == "quiet=False\n"


def test_a_callbacks_own_thread_can_warn(tiny):
    class WarnsInAThread(Callback):
        def after_step(self, run, metrics):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(run.warn, "from a thread").result()

    run = etude.train("gpt", quiet=True, **tiny | {"train.steps": 1, "callbacks": [WarnsInAThread()]})
    assert "from a thread" in (run.folder / "etude-history.jsonl").read_text()


def test_a_resumed_run_does_not_warn_of_its_data_again(tune):
    rows, settings = task_rows.file_of("classify", 40), {"out": "run", "data__seq_len": 4, "train__steps": 2}
    tune("classify", rows, train__stop_at=1, **settings)
    run = tune("classify", rows, **settings)
    assert (run.folder / "etude-history.jsonl").read_text().count("truncated to data.seq_len") == 1


@pytest.mark.parametrize(
    ("train", "own_passes"), [(train_byte_level_bpe, 0), (partial(train_wordpiece, lowercase=False), 1)]
)
def test_a_signal_stops_the_reading_that_the_tokenizers_library_does_in_its_threads(train, own_passes):
    checks = count(1)

    def texts():
        for done in range(10):
            report_progress("Learning tokens", done, 10)
            yield "some words"

    def check():
        if next(checks) > 10 * own_passes:
            raise PausedEarly("signal")

    with cancellable(check), pytest.raises(PausedEarly):
        train(texts, 300)
