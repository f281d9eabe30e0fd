"""Progress on a real terminal, in a log file and in a real notebook; and what a run ends by saying."""

import contextlib
import io
import os
import re
import shlex
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import etude
from etude.reporting.tensorboard import TensorBoard
from etude.reporting.terminal import LogFile, NotebookCell, Terminal
from etude.reporting.wording import detail_lines

from cases import GOOD_ENOUGH
from support import train, words, write

SOURCE = str(Path(etude.__file__).parents[1])
STAMP = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d  "
A_RUN = """
import time
from etude.reporting.terminal import Terminal
display = Terminal()
display.note("caf\\xe9 \\u5b57 [red]")
display.start(0, 1000)
for step in range(1, 501):
    time.sleep(0.0001)
    display.log_step(step, {"loss": 3.25}, 1000)
display.warn("a warning")
display.close()
"""


def on_a_terminal(columns, **environment):
    pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, columns))
    environment = {"PYTHONPATH": SOURCE, "TERM": "xterm", "LC_ALL": "C.UTF-8"} | environment
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": theirs}
    process, shown = subprocess.Popen([sys.executable, "-c", A_RUN], env=environment, **streams), b""
    os.close(theirs)
    with contextlib.suppress(OSError):  # how Linux says that the other side has closed
        while part := os.read(ours, 4096):
            shown += part
    os.close(ours)
    assert (process.communicate()[0], process.returncode) == (b"", 0), shown
    return shown


def frames_in(shown):
    lines = re.split(r"[\r\n]", re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", shown.decode()))
    return [line for line in lines if line.startswith("step")]


@pytest.mark.parametrize(
    ("columns", "last"),
    [
        (120, r"step 500/1,000  ━{15}─{15}  loss 3\.250  [\d,]+ tokens/s  \d+:\d\d left"),
        (42, r"step 500/1,000  loss 3\.250  \d+:\d\d left"),
        (9, r"step 500"),
    ],
)
def test_the_live_line_fits_its_window(columns, last):
    shown = on_a_terminal(columns)
    frames = frames_in(shown)
    assert re.fullmatch(last, frames[-1])
    assert max(map(len, frames)) < columns
    assert shown.count(b"\n") == 3  # two messages, and one on the way to erasing the line
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")  # the cursor is back
    assert "café 字 [red]".encode() in shown and b"\x1b[33mWarning: a warning" in shown


@pytest.mark.parametrize(
    ("encoding", "name"),
    [("ascii", rb"caf\xe9 \u5b57"), ("utf-8", "café 字".encode())],
    ids=["python", "command"],
)
def test_a_terminal_without_colour_or_unicode(encoding, name):
    shown = on_a_terminal(120, NO_COLOR="1", LC_ALL="C", PYTHONIOENCODING=encoding)
    assert name in shown and "#" * 15 + "-" * 15 in frames_in(shown)[-1]
    assert not re.search(rb"\x1b\[([\d;]*;)?[39]\d(;[\d;]*)?m", shown)


def test_a_dumb_terminal_gets_whole_lines():
    shown = on_a_terminal(80, TERM="dumb").decode().replace("\r\n", "\n")
    assert "Warning: a warning\n" in shown and not set(shown) & set("\x1b\r")


@pytest.fixture
def clock(monkeypatch):

    clock = SimpleNamespace(now=0.0, strftime=time.strftime)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr("etude.reporting.terminal.time", clock)
    return clock


def test_a_log_file_gets_timed_lines_at_a_bounded_rate(clock, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with Path("job.log").open("w") as file, contextlib.redirect_stderr(file):
        display = Terminal()
        display.start(0, 7200)
        clock.now += 5  # compiling
        for step in range(1, 7201):
            clock.now += 0.5
            display.log_step(step, {"loss": 2.5}, 600)
        display.warn("late")
        first, *progress, warning = Path("job.log").read_text().splitlines()  # before the file is closed
    assert re.fullmatch(f"{STAMP}step 0/7,200", first) and re.fullmatch(f"{STAMP}Warning: late", warning)
    pattern = rf"{STAMP}step ([\d,]+)/7,200  loss 2\.500  1,200 tokens/s  (\d+):(\d\d) left"
    found = [
        [int(part.replace(",", "")) for part in re.fullmatch(pattern, line).groups()] for line in progress
    ]
    assert all(abs(60 * minutes + seconds - (7200 - step) / 2) <= 0.5 for step, minutes, seconds in found)
    gaps = [(later[0] - earlier[0]) / 2 for earlier, later in pairwise(found[:-1])]
    assert (min(gaps), max(gaps), found[-1][0]) == (10, 60, 7200)


def test_a_long_validation_shows_how_far_it_is_and_then_the_step_again(tiny, clock, monkeypatch):
    def show(_, status):
        shown.append(str(status))
        clock.now += 2

    shown = []
    monkeypatch.setattr(LogFile, "show", show)
    etude.train("gpt", **tiny | {"train.steps": 2, "train.batch_size": 2, "eval.max_batches": 4})
    last_step, *evaluating, again = shown[-5:]
    assert evaluating == [last_step, "Evaluating  50%", "Evaluating  75%"]
    assert again == last_step and again.startswith("step 2/2")


def test_a_log_that_cannot_be_written_stops_nothing(tiny):
    class Full(io.StringIO):
        def write(self, text):
            raise OSError(28, "No space left on device")

    with contextlib.redirect_stderr(Full()):
        assert etude.train("gpt", **tiny).status == "finished"


@pytest.mark.parametrize(
    "value", [["a", "b"], [[1, 2], [3, 4]], {"a": 1, "b": 2}, [{"text": "a"}], 7], ids=str
)
def test_a_users_details_may_have_any_shape_under_our_names(value):
    Terminal().log_details(1, {"valid/samples": value})
    assert detail_lines(dict.fromkeys(("samples", "classes", "tests", "confusion"), value)) == []


def test_a_cell_stays_short_and_keeps_its_warnings(clock, monkeypatch):
    drawn = []

    def display(contents, **_):
        drawn.append(contents)
        return SimpleNamespace(update=display)

    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    cell = NotebookCell()
    for index in range(1000):
        clock.now += 0.01
        cell.write_line(f"<i>{index}", is_warning=index == 500)
    cell.close()
    lines = drawn[-1]["text/plain"].splitlines()
    assert (len(lines), lines[0], lines[-1]) == (31, "<i>0", "<i>999")
    assert lines[10:12] == ["(970 earlier lines are left out)", "<i>500"]
    assert "<b>&lt;i&gt;500</b>" in drawn[-1]["text/html"] and "<i>" not in drawn[-1]["text/html"]
    assert len(drawn) <= 30 + 2 * 10 + 1


def cell_outputs(code):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    client = nbclient.NotebookClient(notebook, kernel_name="python3", timeout=600, startup_timeout=600)
    client.execute(env=os.environ | {"PYTHONPATH": SOURCE, "IPYTHONDIR": str(Path("ipython").absolute())})
    return [
        output
        for output in notebook.cells[0].outputs
        if output.output_type != "stream" or "step" in output.text
    ]


@pytest.mark.slow
def test_a_kernel_has_one_output_that_was_updated():
    (output,) = cell_outputs(A_RUN)
    assert re.fullmatch(
        r"café 字 \[red\]\nWarning: a warning\nstep 500/1,000  loss 3\.250 .* left", output.data["text/plain"]
    )
    assert '<progress value="500" max="1000">' in output.data["text/html"]


@pytest.mark.slow
def test_training_in_a_kernel(tiny):
    settings = tiny | {
        "data.train": str(tiny["data.train"]),
        "train.steps": 60,
        "eval.every": 1,
        "out": "run",
    }
    progress, result = cell_outputs(f"import etude\netude.train('gpt', **{settings!r})")
    lines = progress.data["text/plain"].splitlines()
    assert "Run    run" in lines and "validation at step 60" in lines[-2] and "step 60/60" in lines[-1]
    assert "<th>valid/loss</th>" in result.data["text/html"]


def test_tensorboard_drops_the_steps_that_were_undone():
    for start, end, loss in ((0, 5, 1.0), (2, 3, 2.0)):
        board = TensorBoard(Path("board"))
        board.start(start, 8)
        for step in range(start + 1, end + 1):
            board.log_metrics(step, {"train/loss": loss, "train/grad_norm": float("nan")})
    events = EventAccumulator("board").Reload()  # the reader of TensorBoard's own server
    assert events.Tags()["tensors"] == ["train/loss"]
    found = [(event.step, *event.tensor_proto.float_val) for event in events.Tensors("train/loss")]
    assert found == [(1, 1.0), (2, 1.0), (3, 2.0)]


def test_a_result_is_short_and_its_text_stays_text(tiny):
    paused = train(tiny | {"out": "<b>&run", "train.stop_at": 3})
    assert repr(paused) == "<RunResult <b>&run: paused (stop_at) at step 3 of 8>"
    result = train(tiny | {"out": "<b>&whole", "data.valid": 0.3})
    loss = f"{result.metrics['valid/loss']:.3f}"
    assert f"finished at step 8 of 8, valid/loss {loss}" in repr(result) and len(repr(result)) < 200
    write(result.report, "a page")
    page = result._repr_html_()
    assert f"<td>{loss} ± {result.stderrs['valid/loss']:.3f}</td>" in page
    assert 'href="%3Cb%3E%26whole/report.html"' in page and "<b>" not in page


def test_the_closing_text(command, tiny):
    callback = f"callbacks=[{{name: '{GOOD_ENOUGH}', loss: 100}}]"
    arguments = ("train", "gpt", *words(tiny), "out=my run", callback)
    ended = command(*arguments)
    assert ended.stdout.startswith("Stopped early, as a callback asked. Finished 1 step.")
    assert "step 0/8" in ended.stderr and "step 0/8" not in ended.stdout
    report = write("my run/report.html", "a page")
    assert "The report is my run/report.html." in command(*arguments).stdout
    report.unlink()
    suggested = re.search("`(.*)` writes its report", command(*arguments).stdout)[1]
    assert shlex.split(suggested) == ["etude", "report", "my run"]
