"""Running a GGUF file with llama.cpp's own programs, for the tests and for `benchmarks.gguf_export`."""

import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

HOST = "127.0.0.1"
_PATH = os.pathsep.join([str(Path(__file__).parents[1] / ".llama/bin"), os.environ.get("PATH", "")])
_EXACT = ("-t", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off")  # by default its cache rounds to 16 bits
Request = Callable[..., Any]


def find(program: str) -> str | None:
    """Return the path of a program such as `llama-server`: in `.llama/bin`, or else on the PATH."""
    return shutil.which(program, path=_PATH)


def _run(program: str, folder: Path, *options: object, text: str = "") -> str:
    command = [find(program) or program, "-m", str(Path(folder, "model.gguf")), *map(str, options)]
    ended = subprocess.run(command, input=text.encode(), capture_output=True)
    output, log = (each.decode(errors="replace") for each in (ended.stdout, ended.stderr))
    if ended.returncode:
        raise RuntimeError(f"{program} failed: {log[-2000:]}")
    return output + log


def token_ids(folder: Path, text: str) -> list[int]:
    options = ("--stdin", "--ids", "--no-escape", "--log-disable")
    return json.loads(_run("llama-tokenize", folder, *options, text=text).splitlines()[0])


def last_logits(folder: Path, prompt: str) -> np.ndarray:
    with tempfile.TemporaryDirectory() as out:
        options = ("--no-escape", "--no-warmup", "--save-logits", "--logits-output-dir", out, "-c", 256)
        _run("llama-debug", folder, "-p", prompt, *options, *_EXACT)
        return np.fromfile(Path(out, "llamacpp-model.bin"), np.float32)


def perplexity(folder: Path, text: str, context: int) -> float:
    """Return the perplexity of the second half of each chunk of `context` tokens, with its default cache."""
    with tempfile.TemporaryDirectory() as out:
        Path(out, "text").write_bytes(text.encode())
        options = ("-f", Path(out, "text"), "-c", context, "-b", context, "-t", 1, "--no-escape")
        return float(
            re.findall(r"Final estimate: PPL = ([\d.]+)", _run("llama-perplexity", folder, *options))[0]
        )


def free_port() -> int:
    with socket.create_server((HOST, 0)) as free:
        return free.getsockname()[1]


@contextmanager
def serve(folder: Path, *options: object) -> Iterator[Request]:
    """Start `llama-server`, and give a function of a route and its fields that returns the answer."""
    port = free_port()
    command = [find("llama-server"), "-m", Path(folder, "model.gguf"), "--host", HOST, "--port", port]
    command += ["--offline", "--no-warmup", "--parallel", 1, "-c", 512, *_EXACT, *options]
    with running(command, port, "/health") as ask:
        yield ask


@contextmanager
def running(command: list[Any], port: int, health: str, **options: Any) -> Iterator[Request]:
    """Run a server until the block ends. It is ready when the route `health` gives no error."""
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options
        ) as server,
    ):
        try:
            while not _is_ready(port, health):
                if server.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(
                        f"The server did not start: {log.read()[-2000:].decode(errors='replace')}"
                    )
                time.sleep(0.01)
            yield partial(_request, port)
        finally:
            server.terminate()


def _is_ready(port: int, health: str) -> bool:
    with suppress(ConnectionError, RuntimeError):
        return bool(_request(port, health))
    return False


def _request(port: int, route: str, **fields: Any) -> Any:
    with closing(http.client.HTTPConnection(HOST, port)) as connection:
        connection.request("POST" if fields else "GET", route, json.dumps(fields) if fields else None)
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(f"{route}: {response.read().decode(errors='replace')}")
        return json.load(response)
