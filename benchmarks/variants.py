"""Etude's own runs as peers: the same work on a model or a path that should be just as fast."""

import json
import shutil
from pathlib import Path

from benchmarks.workloads import BACKEND, Workload

_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def variant_keys(variant: str, workload: Workload, folder: Path) -> list[str]:
    """Return the keys that turn a workload, whose model is a local folder, into this variant of it."""
    if variant == BACKEND:
        return ["model.family=transformers"]
    assert workload.pretrained
    copy = shutil.copytree(workload.pretrained, folder / "llama3", dirs_exist_ok=True)
    config = json.loads((copy / "config.json").read_text(encoding="utf-8"))
    config["rope_scaling"] = _LLAMA3 | {"original_max_position_embeddings": 1024}
    (copy / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return [f"model.pretrained={copy}"]
