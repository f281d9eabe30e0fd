"""Formatting numbers, and making users' text safe for a terminal."""

import os
import re
import shlex
import subprocess
import sys

# Also what breaks a line or reorders it. The marks that right-to-left text needs do neither, and stay.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    """Return the text with control characters spelled out, so that it cannot drive the terminal."""
    return _CONTROL.sub(lambda match: _escape(ord(match[0])), text)


def _escape(code: int) -> str:
    return f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"


def to_one_line(text: str) -> str:
    """Escape newlines and tabs too, in a label or name that could pass for further lines or columns."""
    return escape_controls(text).replace("\n", "\\n").replace("\t", "\\t")


def shell_quote(path: str) -> str:
    """Quote an argument of a suggested command, so that the command works as it is shown."""
    path = f"./{path}" if path.startswith("-") else path
    if sys.platform == "win32":  # whose prompt takes no single quotes
        return subprocess.list2cmdline([to_one_line(path)])
    if to_one_line(path) == path and not re.search(r"[\ud800-\udfff]", path):
        return shlex.quote(path)
    plain = (
        chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}"
        for byte in os.fsencode(path)
    )
    return f"$'{''.join(plain)}'"


def format_count(count: int, noun: str) -> str:
    """Return a count with its noun, as in `1,024 steps`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_duration(seconds: float) -> str:
    """Return a duration as `1:02:03`, or `2:03` under an hour."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def format_number(value: float, stderr: float | None = None) -> str:
    """Return a number with any standard error, as in `2.213 ± 0.012`."""
    text = f"{value:,}" if isinstance(value, int) else f"{value:{'.3f' if abs(value) < 1e6 else '.3g'}}"
    return text if stderr is None else f"{text} ± {format_number(float(stderr))}"


def format_metric(name: str, value: float, stderr: float | None = None) -> str:
    """Return a metric's name and value, as in `bits per byte 2.213`."""
    return f"{name.replace('_', ' ')} {format_number(value, stderr)}"
