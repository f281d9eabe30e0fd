"""`generate`: each prompt's continuation, from a model in one process or several."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from etude.inference.generate import Sampling, generate
from etude.inference.model import Model
from etude.observer import Observer
from etude.workflows.tensor_parallel import model_over


def continuations(
    name: str, batches: Iterable[Sequence[str]], sampling: Sampling, tensor: int, observer: Observer
) -> Iterator[tuple[str, str]]:
    """Each prompt with its text. A batch is asked for only when the one before it is done."""
    with model_over(name, tensor, observer) as shared:
        network = shared.model.language_model
        for batch in batches:
            seeded = replace(sampling, seed=secrets.randbits(63) if sampling.seed is None else sampling.seed)
            agreed = shared.agree("generate", prompts=list(batch), sampling=asdict(seeded))
            texts = generate(
                network, shared.model.tokenizer, agreed["prompts"], Sampling(**agreed["sampling"])
            )
            yield from zip(agreed["prompts"], texts, strict=True)


def follow_generation(model: Model, prompts: list[str], sampling: dict[str, Any]) -> None:
    model.generate(prompts, **sampling)
