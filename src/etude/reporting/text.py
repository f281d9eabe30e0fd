"""Numbers and users' text, fit for a terminal."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Control characters are spelled out, so that text cannot drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def figure(name: str, value: float) -> str:
    """`bits per byte 2.213`"""
    if isinstance(value, int):
        return f"{name.replace('_', ' ')} {value:,}"
    return f"{name.replace('_', ' ')} {value:{'.3f' if abs(value) < 1e6 else '.3g'}}"
