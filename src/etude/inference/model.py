"""A trained model, ready for use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import overload

from etude.data.tokenizer import Tokenizer
from etude.errors import ModelError
from etude.inference.generate import Sampling, generate
from etude.model.networks import Network, TokenPredictor


@dataclass(frozen=True)
class Model:
    network: Network
    tokenizer: Tokenizer
    source: str  # where it was loaded from

    @property
    def language_model(self) -> TokenPredictor:
        return self._predictor(("causal",), "predict the next token")

    @property
    def masked_model(self) -> TokenPredictor:
        return self._predictor(("masked", "pairs"), "fill masks")

    def _predictor(self, kinds: tuple[str, ...], task: str) -> TokenPredictor:
        if self.network.kind not in kinds or not isinstance(self.network, TokenPredictor):
            raise ModelError(f"{self.source} is a {self.network.kind} model, and does not {task}.")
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
