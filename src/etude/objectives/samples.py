"""Continuing a file of prompts at each validation."""

from statistics import fmean

from etude.config.schema import ResolvedConfig
from etude.data.chat.dataset import prompt_to_json, read_prompts
from etude.data.io.downloads import to_local_path
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ConfigError
from etude.evaluation.likelihood import Request, log_likelihoods
from etude.evaluation.perplexity import to_perplexity
from etude.evaluation.result import EvalResult
from etude.inference.generate import generate, start_sequences
from etude.inference.model import Model
from etude.inference.sampling import Sampling
from etude.model.networks import Network
from etude.utils.logging import silenced


class Sampler:
    """The draws are the same each time, so samples change only as the model does."""

    def __init__(self, config: ResolvedConfig, network: Network, tokenizer: Tokenizer, chat: bool) -> None:
        if network.kind != "causal":
            raise ConfigError(f"eval.samples.prompts is for a causal model, but this one is {network.kind}.")
        if config.data.valid == 0:
            raise ConfigError(
                "eval.samples.prompts is sampled at each validation, and data.valid=0 has none."
            )
        self._confidential = config.data.confidential
        options = config.eval.samples.model_dump()
        self._prompts = read_prompts(
            to_local_path(options.pop("prompts"), "eval.samples.prompts"), config.data.encoding
        )
        options["chat"] = None if chat else False  # by default, a prompt that a template wrote is left alone
        self._sampling = Sampling(samples=options.pop("count"), seed=config.seed, **options)
        self._model, self._seq_len = Model(network, tokenizer, "the model"), config.data.seq_len

    def check(self) -> None:
        prompts = [prompt for _, prompt in self._prompts]
        start_sequences(self._model.network, self._model.tokenizer, prompts, self._sampling)

    def __call__(self) -> EvalResult:
        """A sample's perplexity is that of its prompt and its continuation, under the model that made it."""
        network, tokenizer = self._model.language_model, self._model.tokenizer
        with silenced():  # `check` has warned of long prompts
            rows = list(generate(network, tokenizer, [prompt for _, prompt in self._prompts], self._sampling))
            sequences = [tuple(row.tokens[: self._seq_len]) for row in rows]
            scores = log_likelihoods(
                self._model, [[Request(tokens, len(tokens) - 1)] for tokens in sequences]
            )
        losses = [-score.log_likelihood / len(score.hits) for (score,) in scores]
        prompts = [(*prompt, index) for prompt in self._prompts for index in range(self._sampling.samples)]
        samples = [
            {
                "id": id_,
                "sample": index,
                "prompt": prompt_to_json(prompt),
                "text": row.text,
                "perplexity": to_perplexity(loss),
            }
            for (id_, prompt, index), row, loss in zip(prompts, rows, losses, strict=True)
        ]
        details = {} if self._confidential else {"samples": samples}
        return EvalResult({"sample_perplexity": to_perplexity(fmean(losses))}, details)
