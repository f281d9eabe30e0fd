"""`python -m bare_system COMMANDS` runs each list of arguments in that JSON as `etude` would, in a process
that lacks what macOS or Windows lacks, and whose files obey Windows' rules.

It imitates them on Linux, and is no run on either.
"""

import builtins
import ctypes
import errno
import fcntl
import io
import json
import os
import re
import signal
import sys
import warnings
from contextlib import suppress
from pathlib import Path

# These have another form on each system, and so are imported while this one is whole.
import filelock  # noqa: F401
import psutil  # noqa: F401
import torch
import torch.distributed as dist

MISSING = {
    signal: "SIGUSR1 SIGUSR2 SIGHUP SIGKILL SIGALRM SIGPIPE SIGSTOP SIGWINCH alarm setitimer pthread_sigmask",
    os: "fork getuid geteuid getpgid killpg setsid nice sysconf confstr statvfs uname mkfifo pread pwrite "
    "sched_getaffinity sched_setaffinity sched_getscheduler getloadavg fdatasync posix_fadvise O_DIRECTORY",
    torch._C: "_c10d_init",
}
real_open, real_os_open, real_fsync = io.open, os.open, os.fsync


def caller():
    """The package that asked for a file."""
    frame = sys._getframe(2)
    while (package := frame.f_globals["__name__"].partition(".")[0]) in ("pathlib", "__main__"):
        frame = frame.f_back
    return package


def in_use(path):
    """Whether it, or anything in it, is open or mapped."""
    with real_open("/proc/self/maps", "rb") as maps:
        held = [os.fsdecode(line.split(maxsplit=5)[-1].strip()) for line in maps if b"/lib" not in line]
    for descriptor in os.listdir("/proc/self/fd"):  # noqa: PTH208
        with suppress(OSError):
            held.append(os.readlink(f"/proc/self/fd/{descriptor}"))  # noqa: PTH115
    place = os.path.realpath(path)
    return any(f"{each}/".startswith(f"{place}/") for each in held)


def guarded(change, replaces=True):
    def guard(path, *target, **options):
        has_code_for_windows = caller() in ("filelock", "tempfile")
        if not has_code_for_windows and any(map(in_use, (path, *target))):
            error = PermissionError(errno.EACCES, "The file is being used by another process", str(path))
            error.winerror = 32
            raise error
        if target and not replaces and os.path.lexists(*target):
            raise FileExistsError(errno.EEXIST, "Cannot create a file when that file already exists")
        return change(path, *target, **options)

    return guard


def refuse(*_, **__):
    raise OSError(errno.EPERM, "Not on this system")


def check_names(event, arguments):
    if event in ("open", "os.mkdir", "os.rename"):
        path = arguments[event == "os.rename"]
        if not isinstance(path, int) and re.search(r'[<>:"|?*\\]|\w[. ](/|$)', os.fsdecode(path)):
            raise OSError(errno.EINVAL, "Invalid argument", path)


def open_file(file, mode="r", buffering=-1, encoding=None, errors=None, newline=None, *rest, **options):
    if caller() == "etude":
        assert "b" in mode or encoding not in (None, "locale"), f"{file} is opened with no encoding"
        if str(file).startswith(("/proc/", "/sys/", "/dev/")):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(file))
    if "b" not in mode and "r" not in mode and newline is None:
        newline = "\r\n"
    return real_open(file, mode, buffering, encoding, errors, newline, *rest, **options)


def open_descriptor(path, *rest, **options):
    if Path(path).is_dir():
        raise PermissionError(errno.EACCES, "Permission denied", str(path))
    return real_os_open(path, *rest, **options)


def fsync(descriptor):
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise OSError(errno.EBADF, "Bad file descriptor")
    real_fsync(descriptor)


def strip():
    for module, names in MISSING.items():
        for name in names.split():
            delattr(module, name)
    for name in set(vars(dist)) - {"is_available", "ProcessGroup", "GroupName"}:
        if not name.startswith("_") and type(vars(dist)[name]) is not type(os):
            delattr(dist, name)
    sys.modules.update(dict.fromkeys(["resource", "fcntl", "pwd", "grp", "termios", "tty", "readline"]))
    os.environ["PATH"] = ""  # and so no compiler
    os.link = os.symlink = ctypes.CDLL = refuse
    os.rename, os.replace = guarded(os.rename, replaces=False), guarded(os.replace)
    os.unlink = os.remove = guarded(os.unlink)
    os.open, os.fsync = open_descriptor, fsync
    io.open = builtins.open = open_file
    sys.modules["shutil"]._use_fd_functions = False
    sys.addaudithook(check_names)
    warnings.filterwarnings("error", category=EncodingWarning, module=r"etude\b")


if __name__ == "__main__":
    commands, endings = json.loads(sys.argv[1]), []
    strip()
    from etude.cli.main import main
    from etude.hf import tensor_files

    tensor_files._SMALL_BYTES = 0  # so that files are mapped, as those of real models are
    for arguments in commands:
        sys.argv = ["etude", *arguments]
        try:
            main()
        except SystemExit as ended:
            endings.append(ended.code)
    print(json.dumps(endings))
