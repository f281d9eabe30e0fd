"""What TensorBoard shows of a run that went back, read through its default loader."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

import grpc
import pytest
from tensorboard.context import RequestContext
from tensorboard.data import grpc_provider, server_ingester

from etude.reporting.tensorboard import TensorBoard

import support


@contextmanager
def default_loader(folder):
    """Yields a function that gives the steps of each curve, from the data server behind `tensorboard`."""
    try:
        binary = server_ingester.get_server_binary().path
    except server_ingester.NoDataServerError:
        pytest.skip("TensorBoard has no data server for this platform")
    port = Path("port")
    command = [
        binary,
        f"--logdir={folder}",
        "--reload=1",
        "--port=0",
        f"--port-file={port}",
        "--die-after-stdin",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as server:
        support.wait_for(lambda: port.exists() and port.read_text().endswith("\n"), server)
        url = f"localhost:{int(port.read_text())}"
        with grpc.insecure_channel(url, [("grpc.enable_http_proxy", 0)]) as channel:
            provider = grpc_provider.GrpcDataProvider(url, grpc_provider.make_stub(channel))

            def curves():
                runs = provider.read_scalars(
                    RequestContext(), experiment_id="", plugin_name="scalars", downsample=100
                )
                return {tag: [point.step for point in points] for tag, points in runs.get(".", {}).items()}

            yield curves


def record(board, steps):
    for step in steps:
        board.log_metrics(step, {"train/loss": 1.0})
        if step % 2 == 0:
            board.log_metrics(step, {"valid/loss": 2.0})


@pytest.mark.parametrize("same_process", [True, False])
def test_undone_validations_are_not_shown(same_process):
    board = TensorBoard(Path("board"))
    board.start(0, 9)
    record(board, range(1, 7))
    if not same_process:
        with next(Path("board").iterdir()).open("ab") as file:
            file.write(b"\x40\x00\x00")  # killed while it wrote
        board = TensorBoard(Path("board"))
    board.start(2, 9)
    record(board, [3])
    with default_loader("board") as curves:
        support.wait_for(lambda: curves().get("train/loss") == [1, 2, 3])
        assert curves()["valid/loss"] == [2]


def test_a_running_server_drops_them_too_and_other_files_stay():
    theirs = support.write("board/events.out.tfevents.1.their-machine", b"")
    board = TensorBoard(Path("board"))
    board.start(0, 9)
    record(board, range(1, 7))
    with default_loader("board") as curves:
        support.wait_for(lambda: curves().get("valid/loss") == [2, 4, 6])
        board.start(2, 9)
        record(board, [3])
        support.wait_for(lambda: curves()["train/loss"] == [1, 2, 3])
        assert curves()["valid/loss"] == [2]
    assert theirs.exists()
