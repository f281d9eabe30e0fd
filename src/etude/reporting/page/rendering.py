"""Filling the templates. Whatever goes into one is escaped."""

import base64
import hashlib
import time
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from etude.reporting.page import wording
from etude.reporting.text import counted, printable
from etude.version import __version__

_TEMPLATES = Path(__file__).with_name("templates")


def rendered(template: str, **values: Any) -> str:
    page = _environment().get_template(template).render(values, written=time.strftime("%Y-%m-%d %H:%M %Z"))
    return printable(page).encode(errors="backslashreplace").decode()  # a file's name may be no Unicode


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATES),
        autoescape=True,
        auto_reload=False,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    style, script = ((_TEMPLATES / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    checksum = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals |= {
        "style": Markup(style),
        "script": Markup(script),
        "script_checksum": checksum,
        "version": __version__,
    }
    environment.filters |= {
        "number": wording.number,
        "compact": wording.compact,
        "time": wording.length_of_time,
        "moment": wording.moment,
        "counted": counted,
        "words": wording.title_of,
    }
    return environment
