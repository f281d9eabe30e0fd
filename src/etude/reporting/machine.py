"""What a bug report needs to know of a machine, and nothing that says whose it is.

Every fact is one that is chosen here: no path is given, and only listed environment variables are read out.
"""

import getpass
import os
import platform
import re
import shutil
import socket
import tempfile
from collections import defaultdict
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch
from huggingface_hub.constants import HF_HUB_CACHE

from etude.data.io.cache import Cache
from etude.data.io.tables import free_host_memory
from etude.utils.formatting import format_count, to_one_line
from etude.version import __version__

_EXTRAS_FOR_DEVELOPERS = ("bench", "dev", "fuzz", "test")
_ALSO_OF_NOTE = ("hf_xet", "kernels", "triton")  # no requirements, but used if they are there
_FEATURES = re.compile(r"avx.*|amx.*|fma3|f16c|neon.*|sve.*|sme.*|bf16|i8mm|dot|fp16.*")
_SHOWN_VARIABLES = (
    *("OMP_NUM_THREADS", "OMP_WAIT_POLICY", "OMP_PROC_BIND", "MKL_NUM_THREADS", "MKL_CBWR"),
    *("MKL_ENABLE_INSTRUCTIONS", "ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "ONEDNN_DEFAULT_FPMATH_MODE"),
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_LAUNCH_BLOCKING", "CUBLAS_WORKSPACE_CONFIG"),
    *("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "PYTORCH_ALLOC_CONF", "TRITON_INTERPRET"),
    *("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ENABLE_MPS_FALLBACK", "NCCL_P2P_DISABLE", "NCCL_IB_DISABLE"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_XET", "TOKENIZERS_PARALLELISM"),
    *("PYTHONUTF8", "LANG", "LC_ALL"),
)
# Of these it only says that they are set, since their values are paths, hosts or credentials.
_NAMED_VARIABLES = (
    *("ETUDE_CACHE", "XDG_CACHE_HOME", "TMPDIR", "HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT", "HF_TOKEN"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy", "SSL_CERT_FILE"),
    *("LD_PRELOAD", "LD_LIBRARY_PATH", "PYTHONPATH", "CUDA_HOME", "CC", "CONDA_PREFIX", "SLURM_JOB_ID"),
)
_SECRET_VARIABLE = re.compile(r"token|secret|passw|key|credential|auth", re.IGNORECASE)
_SHORTEST_SECRET = 6  # a shorter value, such as `false`, would be found in ordinary words
_HIDDEN = "[hidden]"


def describe_machine(devices: list[torch.device]) -> dict[str, dict[str, str]]:
    """Return the facts, by section and by name."""
    versions, extras = _describe_packages()
    return {
        "versions": versions,
        "extras": extras,
        "system": _describe_system(),
        "devices": {str(device): _describe_device(device) for device in devices if device.type != "cpu"},
        "disks": _describe_disks(),
        "environment": {name: anonymise(os.environ[name]) for name in _SHOWN_VARIABLES if name in os.environ}
        | {name: "set" for name in _NAMED_VARIABLES if os.environ.get(name)},
    }


def anonymise(text: str) -> str:
    """Return a text that Etude did not write, on one line and without secrets, URLs, folders or names."""
    secrets = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, _HIDDEN) if len(secret) >= _SHORTEST_SECRET else text
    text = re.sub(r"\b[A-Za-z][\w+.-]*://\S+|\bhf_[A-Za-z0-9]{20,}|\S+@\S+", _HIDDEN, text)
    home = os.path.expanduser("~")  # noqa: PTH111, since `Path` raises if there is no home
    text = text.replace(home, "~") if Path(home).name else text  # first, since it may have a space
    text = re.sub(r"(?<![\w/\\])(?:~|[A-Za-z]:)?(?:[/\\]+[^\s/\\'\"]+)+[/\\]+", ".../", text)
    names = {Path(home).name, socket.gethostname(), socket.gethostname().partition(".")[0]}
    with suppress(OSError, KeyError, ImportError):  # a container's user may have no name
        names.add(getpass.getuser())
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?i)(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", _HIDDEN, text)
    return to_one_line(" ".join(text.split()))


def _describe_packages() -> tuple[dict[str, str], dict[str, str]]:
    """Return the versions of what Etude requires, and the state of each extra."""
    required: dict[str | None, list[str]] = defaultdict(list)  # by extra
    with suppress(metadata.PackageNotFoundError):  # as when it runs from its source
        for requirement in metadata.requires("etude") or ():
            extra = re.search(r"""extra == ['"](.+?)['"]""", requirement)
            required[extra[1] if extra else None].append(re.split(r"[^\w.-]", requirement)[0])
    versions = {"etude": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for name in required.pop(None, ["transformers", "tokenizers", "huggingface_hub", "numpy"]):
        versions.setdefault(name, _find_version(name) or "missing")
    versions |= {name: found for name in _ALSO_OF_NOTE if (found := _find_version(name))}
    extras = {}
    for extra_name, names in required.items():
        if extra_name not in _EXTRAS_FOR_DEVELOPERS:
            listed = ", ".join(f"{name} {_find_version(name) or 'missing'}" for name in names)
            extras[str(extra_name)] = listed if any(map(_find_version, names)) else "not installed"
    return versions, extras


def _find_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _describe_system() -> dict[str, str]:
    processor: Any = torch.cpu.get_capabilities()
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = format_count(torch.get_num_threads(), "thread")
    builds = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    backends = {"MKL": torch.backends.mkl.is_available(), "oneDNN": torch.backends.mkldnn.is_available()}
    build = [f"{name} {version}" for name, version in builds.items() if version]
    build += [name for name, present in backends.items() if present]
    system = {
        "os": anonymise(platform.platform()),  # a kernel's release may have its builder's name
        "processor": f"{processor.get('cpu_name') or 'unknown'}, {platform.machine()}",
        "features": " ".join(sorted(n for n, has in processor.items() if has and _FEATURES.fullmatch(n))),
        "cores": f"{os.cpu_count()}, of which {usable} may be used; PyTorch takes {threads}",
        "memory": f"{_gigabytes(psutil.virtual_memory().total)}, with {_gigabytes(free_host_memory())} free",
        "torch build": ", ".join([*build, torch.backends.cpu.get_cpu_capability()]),
    }
    with suppress(OSError):
        if driver := re.search(r"\b\d{3}\.[\d.]+", Path("/proc/driver/nvidia/version").read_text("utf-8")):
            system["nvidia driver"] = driver[0]
    return system


def _describe_device(device: torch.device) -> str:
    try:
        if device.type == "mps":
            return f"Apple GPU, {_gigabytes(torch.mps.recommended_max_memory())}"
        card, (free, total) = torch.cuda.get_device_properties(device), torch.cuda.mem_get_info(device)
        memory = f"{_gigabytes(total)}, with {_gigabytes(free)} free"
        return f"{card.name}, compute capability {card.major}.{card.minor}, {memory}"
    except Exception as error:  # a device that does not answer is what the report is for
        return anonymise(f"{type(error).__name__}: {error}")


def _describe_disks() -> dict[str, str]:
    folders = {
        "working folder": Path(),
        "Etude's cache": Cache().folder,
        "the hub's cache": Path(HF_HUB_CACHE),
        "temporary folder": Path(tempfile.gettempdir()),
    }
    return {name: _describe_disk(folder) for name, folder in folders.items()}


def _describe_disk(folder: Path) -> str:
    try:
        nearest = next(each for each in (folder, *folder.parents) if each.exists())
        facts = [f"{_gigabytes(shutil.disk_usage(nearest).free)} free"]
    except (OSError, StopIteration):
        return "cannot be read"
    if nearest != folder:
        facts.append("not made yet")
    if not os.access(nearest, os.W_OK):
        facts.append("read-only")
    return ", ".join(facts)


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
