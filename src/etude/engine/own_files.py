"""The names of the files that Etude writes in a run's folders. Any other file there is the user's."""

import re
from pathlib import Path

from etude.files import remove_own

_OWN = re.compile(
    r"(step-\d+/)?("
    r"(manifest|state|model|config|generation_config|adapter_config|etude-run|etude_cloze)\.json|config\.yaml"
    r"|tokenizer(_config)?\.json|model\.safetensors\.index\.json"
    r"|(weights|optimizer|carried|model(-\d+-of-\d+)?|adapter_model|etude_prompts)\.safetensors"
    r"|(weights|optimizer)/(shard-\d+-)?model-\d+-of-\d+\.safetensors"
    r"|events\.out\.tfevents\.[^/]+|[a-z]+-\w+-step-\d+\.png"
    r")"
)


def clear(path: Path) -> None:
    """Delete one of a run's files or folders, but for what the user has put inside."""
    remove_own(path, lambda name: bool(_OWN.fullmatch(name)))
