"""Fuzzers for Etude's own parsers. They need the `fuzz` extra, and CI does not run them.

    python -m fuzz.NAME [libFuzzer options], such as -max_total_time=90

Anything but an `InputError` is a finding. libFuzzer saves its input as crash-HASH; give that file
as an argument to see it again.
"""

import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path


def run(prepare: Callable[[], Iterable[bytes]], target: Callable[[bytes], None], *options: str) -> None:
    """Fuzz `target`, starting from the inputs that `prepare` yields. Both are called in a scratch folder."""
    import atheris

    from etude.errors import InputError

    # libFuzzer ends the process itself, so the folder is left for the system to clear away.
    start, scratch = Path.cwd(), Path(tempfile.mkdtemp(prefix="etude-fuzz-"))
    given = [word if word.startswith("-") else str(start / word) for word in sys.argv[1:]]
    os.environ["ETUDE_CACHE"] = str(scratch / "cache")
    os.chdir(scratch)
    (seeds := scratch / "seeds").mkdir()
    for index, seed in enumerate(prepare()):
        (seeds / str(index)).write_bytes(seed)

    def one_input(content: bytes) -> None:
        with suppress(InputError):
            target(content)

    corpus = [] if any(map(os.path.isfile, given)) else [str(seeds)]
    defaults = [f"-artifact_prefix={start}/", "-timeout=30", "-print_final_stats=1", *options]
    atheris.Setup([sys.argv[0], *defaults, *given, *corpus], one_input)
    atheris.Fuzz()
