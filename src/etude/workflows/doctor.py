"""`etude doctor`: checking this machine's devices and kernels, and describing it for a bug report."""

import math
import shutil
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from typing import Any, Literal

import torch

from etude.distributed.device import DTYPES, compute_dtype
from etude.reporting.machine import anonymise, describe_machine
from etude.utils.formatting import format_count
from etude.utils.logging import logger
from etude.workflows.kernel_checks import CHECKS, FP32_CHECKS, NF4, Comparison, Trial, describe_kernels

_WIDE_MODEL = 4096  # a hidden size, since only a wide model gets 16 bits on a CPU
_LINE, _LONGEST_MESSAGE = 110, 400
_CHOOSING = "choosing kernels"  # the name of a check that is listed only if it fails


@dataclass(frozen=True)
class Check:
    """The result of one check, on one device in one precision."""

    name: str
    device: str
    precision: str
    status: Literal["passed", "failed", "skipped"]
    error: float | None = None  # the largest relative error of any tensor, if they were all finite
    tolerance: float | None = None
    detail: str = ""  # what went wrong, or why it was skipped
    remedy: str = ""


@dataclass(frozen=True)
class Checkup:
    """What `etude doctor` found. As text or as a dictionary, it may go into a public bug report."""

    machine: dict[str, dict[str, str]]
    kernels: dict[str, dict[str, str]]  # those that Etude picks, by device and precision
    checks: list[Check]
    notes: list[str]

    @property
    def passed(self) -> bool:
        """Whether no check failed."""
        return all(check.status != "failed" for check in self.checks)

    def as_dict(self) -> dict[str, Any]:
        """Return all of it, as `etude doctor --json` prints it."""
        return {"passed": self.passed, **asdict(self)}

    def __str__(self) -> str:
        return "\n".join(self._lines())

    __repr__ = __str__  # for a notebook

    def _lines(self) -> Iterator[str]:
        versions = ", ".join(f"{name}=={version}" for name, version in self.machine["versions"].items())
        yield from ("Versions", _wrap(versions).replace("==", " "))
        for title, facts in self.machine.items():
            if facts and title != "versions":
                yield from _section(title.capitalize(), facts)
        for place, kernels in self.kernels.items():
            yield from _section(f"Kernels on {place}", kernels)
        for device in dict.fromkeys(check.device for check in self.checks):
            yield from _table(device, [check for check in self.checks if check.device == device])
        for note in self.notes:
            yield from ("", _wrap(f"Note: {note}", first=""))
        failed = [check for check in self.checks if check.status == "failed"]
        for remedy in dict.fromkeys(check.remedy for check in failed):
            yield ""
            for check in (check for check in failed if check.remedy == remedy):
                yield _wrap(
                    f"FAILED: {check.name} on {check.device} in {check.precision}. {check.detail}", ""
                )
            yield _wrap(remedy, first="")
        ran = format_count(sum(check.status != "skipped" for check in self.checks), "check")
        yield from ("", f"{len(failed)} of {ran} failed." if failed else f"All {ran} passed.")


def doctor() -> Checkup:
    """Run every check on every device, in each precision that Etude would take there."""
    kernels, checks = {}, list[Check]()
    # PyTorch says in a warning why it finds no GPU, and Etude why it passes over a kernel.
    with warnings.catch_warnings(record=True) as warned, torch.inference_mode(False), torch.enable_grad():
        warnings.simplefilter("default", UserWarning)
        devices = _find_devices()
        machine = describe_machine(devices)  # before the checks take any memory
        for device in devices:
            logger.info(f"Checking {device}")  # the last word, if a kernel takes the process with it
            try:
                # Triton launches its kernels on the current device, wherever their tensors are.
                with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                    for precision in _find_precisions(device):
                        checks += _run_checks(device, precision)
                        kernels[f"{device} in {precision}"] = describe_kernels(
                            Trial(device, DTYPES[precision])
                        )
            except Exception as error:
                checks.append(_raised(Check(_CHOOSING, str(device), "fp32", "failed"), error))
    notes = [_shorten(str(each.message)) for each in warned if issubclass(each.category, UserWarning)]
    if shutil.which("nvidia-smi") and not torch.cuda.is_available():
        notes.append(
            "This machine has NVIDIA's tools, but PyTorch finds no GPU. Look at CUDA_VISIBLE_DEVICES, and "
            "install a build of PyTorch for a CUDA version that the driver supports."
        )
    return Checkup(machine, kernels, checks, list(dict.fromkeys(notes)))


def _find_devices() -> list[torch.device]:
    cards = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    names = ["cpu", *(f"cuda:{index}" for index in cards)]
    return list(map(torch.device, [*names, "mps"] if torch.backends.mps.is_available() else names))


def _find_precisions(device: torch.device) -> list[str]:
    used = (torch.float32, compute_dtype("auto", device, _WIDE_MODEL))
    return [name for name, dtype in DTYPES.items() if dtype in used]


def _run_checks(device: torch.device, precision: str) -> Iterator[Check]:
    for name, run in (CHECKS | FP32_CHECKS if precision == "fp32" else CHECKS).items():
        check = Check(name, str(device), precision, "failed")
        if name == NF4 and not find_spec("bitsandbytes"):
            yield replace(check, status="skipped", detail="It needs the extra `quantize`.")
        else:
            yield _run_check(check, run, device)


def _run_check(check: Check, run: Callable[[Trial], Comparison], device: torch.device) -> Check:
    try:
        comparison = run(Trial(device, DTYPES[check.precision]))
        errors = comparison.errors()
    except Exception as error:
        return _raised(check, error)
    worst, tolerance = max(errors, key=errors.__getitem__), comparison.tolerance
    check = replace(check, error=errors[worst] if math.isfinite(errors[worst]) else None, tolerance=tolerance)
    if errors[worst] <= tolerance:
        return replace(check, status="passed")
    detail = f"The {worst} is not finite, or has the wrong shape."
    if check.error is not None:
        detail = f"The {worst} has a relative error of {check.error:.2g}, where {tolerance:.2g} is allowed."
    return replace(check, detail=detail, remedy=_remedy(check))


def _raised(check: Check, error: Exception) -> Check:
    remedy = _remedy(check)
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in str(error):
        remedy = "The device has no memory left. Stop what is using it, and run `etude doctor` again."
    return replace(check, detail=f"It raised {_shorten(f'{type(error).__name__}: {error}')}", remedy=remedy)


def _remedy(check: Check) -> str:
    if check.name == NF4:
        advice = "Leave out model.quantize and --quantize, or try another release of bitsandbytes."
    elif check.precision != "fp32":
        advice = "If the checks in fp32 pass, use train.precision=fp32 and --precision fp32 for now."
    elif check.device == "cpu":
        advice = (
            "Do not train here yet. Install PyTorch again, or try ATEN_CPU_CAPABILITY=avx2, which keeps it "
            "from the processor's newer instructions."
        )
    else:
        advice = (
            f"Do not train on {check.device} yet: use another device, or train.device=cpu. Try a newer "
            "driver, and a build of PyTorch that supports this GPU."
        )
    return f"{advice} Please send all of this output with a bug report."


def _shorten(message: str) -> str:
    return textwrap.shorten(anonymise(message), _LONGEST_MESSAGE)


def _wrap(text: str, first: str = "  ", rest: str = "  ") -> str:
    return textwrap.fill(
        text,
        _LINE,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _section(title: str, facts: Mapping[str, str]) -> Iterator[str]:
    yield from ("", title)
    width = max(map(len, facts)) + 2
    for name, value in facts.items():
        yield _wrap(value or '""', f"  {name:{width}}", " " * (width + 2))


def _table(device: str, checks: list[Check]) -> Iterator[str]:
    """Lay a device's checks out with a column for each precision."""
    precisions = list(dict.fromkeys(check.precision for check in checks))
    cells = {(check.name, check.precision): _cell(check) for check in checks}
    rows = {f"Relative errors on {device}": precisions}
    rows |= {f"  {name}": [cells.get((name, each), "") for each in precisions] for name, _ in cells}
    yield ""
    for name, row in rows.items():
        yield f"{name:29}{''.join(f'{cell:16}' for cell in row)}".rstrip()


def _cell(check: Check) -> str:
    word = {"passed": "ok", "failed": "FAILED", "skipped": "skipped"}[check.status]
    return word if check.error is None else f"{check.error:.0e} {word}"
