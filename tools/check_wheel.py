"""Check what `make wheel` built as a user would get it: in a new environment, away from the checkout.

That environment has no extras, so an import that pyproject.toml does not declare fails. With `--git`, it is
installed from the last commit by a git URL instead.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
import venv
import wave
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_RUN_FILES = ("summary.json", "report.html", "model/model.safetensors", "model/README.md")
_NEEDING_EXTRAS = {
    "export run out --format gguf": "'etude[gguf]'",
    "export run out --format onnx": "'etude[onnx]'",
    "generate run --quantize nf4": "'etude[quantize]'",
    "sweep gpt --over seed=1,2": "'etude[sweep]'",
    "prepare gpt data.train=s3://bucket/corpus": "'etude[s3]'",
    "prepare tera data.train=silence.wav": "'etude[speech]'",
    "train gpt log.trackers=wandb": "wandb",
    "train gpt log.trackers=mlflow": "mlflow",
}


def main() -> None:
    """Check the archives in `dist/`, then install Etude and use it."""
    source = f"git+{ROOT.as_uri()}" if "--git" in sys.argv else _check_archives()
    with tempfile.TemporaryDirectory(prefix="etude-wheel-") as folder:
        etude = _install(source, Path(folder, "env")) / "etude"
        _train_and_generate(etude, Path(folder))
        _check_missing_extras(etude)
    print(f"{source} installs, trains and generates, and names each extra that it lacks.")


def _check_archives() -> Path:
    """Check that the wheel and the sdist have every file of the source, and return the wheel."""
    (wheel,), (sdist,) = ROOT.glob("dist/*.whl"), ROOT.glob("dist/*.tar.gz")
    with zipfile.ZipFile(wheel) as archive:
        compare(ROOT / "src", wheel.name, {name for name in archive.namelist() if ".dist-info/" not in name})
    with tarfile.open(sdist) as sources:
        packed = {name.partition("/src/")[2] for name in sources.getnames() if "/src/" in name}
        compare(ROOT / "src", sdist.name, packed)
    return wheel


def compare(source: Path, archive: str, packed: set[str]) -> None:
    """Exit unless the names `packed` in an archive are exactly the files under `source`."""
    files = (path for path in source.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    if differing := packed ^ {path.relative_to(source).as_posix() for path in files}:
        sys.exit(f"Only one of src/ and {archive} has {', '.join(sorted(differing))}.")


def _install(source: str | Path, environment: Path) -> Path:
    """Install as the Makefile does, with pip for PyTorch and uv for the rest. Return the `bin` folder."""
    venv.create(environment)
    pinned = ROOT / "constraints.txt"
    pip = (sys.executable, "-m", "pip", "--python", environment)
    _run(*pip, "install", "--quiet", "--no-compile", "--requirement", pinned)
    uv = (sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", environment)
    _run(*uv, "--excludes", pinned, source)
    return environment / ("Scripts" if os.name == "nt" else "bin")


def _train_and_generate(etude: Path, folder: Path) -> None:
    os.chdir(folder)
    os.environ["ETUDE_CACHE"] = str(folder / "cache")
    os.environ.pop("PYTHONPATH", None)
    _run(etude, "--version")
    _run(etude, "train", "gpt", "train.steps=5", "eval.every=0", "train.threads=1", "out=run")
    if missing := [name for name in _RUN_FILES if not Path("run", name).is_file()]:
        sys.exit(f"The run has no {', '.join(missing)}.")
    _run(etude, "generate", "run", "--prompt", "The", "--max-new-tokens", "5")


def _check_missing_extras(etude: Path) -> None:
    """Exit unless each command that needs an extra prints one error, which says what to install."""
    with wave.open("silence.wav", "wb") as recording:
        recording.setparams((1, 2, 16000, 0, "NONE", ""))
        recording.writeframes(bytes(32000))
    for command, remedy in _NEEDING_EXTRAS.items():
        ended = subprocess.run([etude, *command.split()], capture_output=True, text=True)
        errors = ended.stderr.partition("Error: ")[2].splitlines()
        if ended.returncode != 2 or len(errors) != 1 or f"pip install {remedy}" not in errors[0]:
            sys.exit(f"Status {ended.returncode} from `etude {command}`, which printed:\n{ended.stderr}")


def _run(*command: str | Path) -> None:
    if status := subprocess.call(command):
        sys.exit(f"Status {status} from: {' '.join(map(str, command))}")


if __name__ == "__main__":
    main()
