"""The extras: packages that only some features need, and the one message for their absence."""

from importlib.util import find_spec

from etude.errors import InputError

# By extra: the feature that needs it, and the modules that show it is installed.
_EXTRAS = {
    "gguf": ("GGUF", ["gguf"]),
    "onnx": ("ONNX", ["onnxscript", "onnxruntime"]),
    "quantize": ("nf4", ["bitsandbytes"]),
    "sweep": ("A sweep", ["optuna", "scipy"]),
}


def require_extra(extra: str) -> None:
    """Raise an `InputError` that says how to install an extra, unless it is installed."""
    feature, modules = _EXTRAS[extra]
    if not all(map(find_spec, modules)):
        raise InputError(f"{feature} needs an extra: pip install 'etude[{extra}]'.")
