"""Check what `make wheel` built as a user would get it: in a new environment, away from the checkout.

That environment has no extras, so an import that pyproject.toml does not declare fails.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_RUN_FILES = ("summary.json", "report.html", "model/model.safetensors", "model/README.md")


def main() -> None:
    """Check the archives in `dist/`, then install the wheel and use it."""
    (wheel,), (sdist,) = ROOT.glob("dist/*.whl"), ROOT.glob("dist/*.tar.gz")
    with zipfile.ZipFile(wheel) as archive:
        compare(ROOT / "src", wheel.name, {name for name in archive.namelist() if ".dist-info/" not in name})
    with tarfile.open(sdist) as sources:
        packed = {name.partition("/src/")[2] for name in sources.getnames() if "/src/" in name}
        compare(ROOT / "src", sdist.name, packed)
    with tempfile.TemporaryDirectory(prefix="etude-wheel-") as folder:
        _train_and_generate(_install(wheel, Path(folder, "env")), Path(folder))
    print(f"{wheel.name} has every file of the source, installs, trains and generates.")


def compare(source: Path, archive: str, packed: set[str]) -> None:
    """Exit unless the names `packed` in an archive are exactly the files under `source`."""
    files = (path for path in source.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    if differing := packed ^ {path.relative_to(source).as_posix() for path in files}:
        sys.exit(f"Only one of src/ and {archive} has {', '.join(sorted(differing))}.")


def _install(wheel: Path, environment: Path) -> Path:
    """Install as the Makefile does, with pip for PyTorch and uv for the rest. Return the `bin` folder."""
    venv.create(environment)
    pinned = ROOT / "constraints.txt"
    pip = (sys.executable, "-m", "pip", "--python", environment)
    _run(*pip, "install", "--quiet", "--no-compile", "--requirement", pinned)
    uv = (sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", environment)
    _run(*uv, "--excludes", pinned, wheel)
    return environment / ("Scripts" if os.name == "nt" else "bin")


def _train_and_generate(programs: Path, folder: Path) -> None:
    os.chdir(folder)
    os.environ["ETUDE_CACHE"] = str(folder / "cache")
    os.environ.pop("PYTHONPATH", None)
    etude = programs / "etude"
    _run(etude, "--version")
    _run(etude, "train", "gpt", "train.steps=5", "eval.every=0", "train.threads=1", "out=run")
    if missing := [name for name in _RUN_FILES if not Path("run", name).is_file()]:
        sys.exit(f"The run has no {', '.join(missing)}.")
    _run(etude, "generate", "run", "--prompt", "The", "--max-new-tokens", "5")


def _run(*command: str | Path) -> None:
    if status := subprocess.call(command):
        sys.exit(f"Status {status} from: {' '.join(map(str, command))}")


if __name__ == "__main__":
    main()
