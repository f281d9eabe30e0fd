"""A trained model, ready for use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import overload

from etude.data.tokenizer import Tokenizer
from etude.errors import ModelError
from etude.inference.generate import Sampling, generate
from etude.model.networks import CausalLM, Network


@dataclass(frozen=True)
class Model:
    network: Network
    tokenizer: Tokenizer
    source: str  # where it was loaded from

    @property
    def language_model(self) -> CausalLM:
        if not isinstance(self.network, CausalLM):
            raise ModelError(f"{self.source} does not predict the next token.")
        return self.network

    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        prompt: str = ...,
        *,
        max_new_tokens: int = ...,
        temperature: float = ...,
        seed: int | None = ...,
    ) -> str: ...

    @overload
    def generate(
        self,
        prompt: Sequence[str],
        *,
        max_new_tokens: int = ...,
        temperature: float = ...,
        seed: int | None = ...,
    ) -> list[str]: ...

    def generate(
        self,
        prompt: str | Sequence[str] = "",
        *,
        max_new_tokens: int = Sampling.max_new_tokens,
        temperature: float = Sampling.temperature,
        seed: int | None = None,
    ) -> str | list[str]:
        """The continuation of a prompt, or of each in a list. A temperature of 0 is greedy."""
        prompts = [prompt] if isinstance(prompt, str) else prompt
        sampling = Sampling(max_new_tokens, temperature, seed)
        texts = list(generate(self.language_model, self.tokenizer, prompts, sampling))
        return texts[0] if isinstance(prompt, str) else texts
