"""Ways to break a run or its mirror, and to see what is left."""

import errno
import os
import shutil
import sys
from itertools import count
from pathlib import Path

import etude
from etude.runs import mirror, mirror_sync

from support import write

KILLED, FAILED = 9, 28
CHANGES = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate")


def struck(fault, point, work):
    """Do `work` in a copy of this process. At its `point`-th change to a file it dies, or the disk fills."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    changes, here = count(), str(Path.cwd())

    def hook(event, arguments):
        if event not in CHANGES or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        if str(Path(str(arguments[0])).absolute()).startswith(here) and next(changes) >= point:
            if fault == "kill":
                os._exit(KILLED)
            if event in ("open", "os.mkdir"):
                raise OSError(errno.ENOSPC, "No space left on device", str(arguments[0]))

    status = 1
    try:
        sys.addaudithook(hook)
        work()
        status = 0
    except (OSError, etude.EtudeError) as error:
        status = FAILED if "No space left" in str(error) else 1
    finally:
        os._exit(status)


def at_each_point(fault, stride, work, check):
    point, status = stride // 2 - stride, None
    while status != 0:
        point += stride
        for path in Path().iterdir():
            if path.name in ("run", "cache", "export"):
                shutil.rmtree(path)
        status = struck(fault, point, work)
        assert status in (0, KILLED if fault == "kill" else FAILED), point
        check()
    return point


def spoil(path):
    write(path, Path(path).read_bytes()[:-4] + b"oops")


def before_each(monkeypatch, owner, method, action):
    original = getattr(owner, method)

    def wrapped(*arguments, **options):
        action(*arguments)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, wrapped)


def files_in(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != mirror.INDEX)
    return {path.relative_to(folder): path.read_bytes() for path in paths if not path.name.startswith(".")}


def hurry_the_mirror(monkeypatch):
    for name, seconds in {"LOOK_SECONDS": 0.01, "RETRY_SECONDS": 0.01, "OUTAGE_SECONDS": 0}.items():
        monkeypatch.setattr(mirror_sync, name, seconds)
