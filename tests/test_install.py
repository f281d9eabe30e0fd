"""`make check-wheel` installs the wheel itself."""

import re
import tomllib
from pathlib import Path

import pytest

import etude
from tools import check_wheel

from support import write

ROOT = Path(__file__).parents[1]


def test_version(command):
    ended = command("--version")
    assert (ended.returncode, ended.stdout) == (0, f"etude {etude.__version__}\n")


def test_the_install_page_lists_every_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    section = (
        (ROOT / "docs/guides/install.md").read_text(encoding="utf-8").split("## Extras")[1].split("##")[0]
    )
    assert set(re.findall(r"^\| `(\w+)`", section, re.MULTILINE)) == set(project["optional-dependencies"])


def test_the_wheel_check_notices_a_file_that_was_left_out():
    for name in ("a.py", "page/style.css", "__pycache__/a.pyc"):
        write(f"src/etude/{name}", "")
    check_wheel.compare(Path("src"), "the wheel", {"etude/a.py", "etude/page/style.css"})
    with pytest.raises(SystemExit, match=r"the wheel has etude/page/style\.css\.$"):
        check_wheel.compare(Path("src"), "the wheel", {"etude/a.py"})
