"""`etude.Model`: a loaded network with its tokenizer, which generates, predicts and embeds."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from etude.config.arguments import Columns, parse_options, validate_arguments
from etude.data.audio.clips import AUDIO
from etude.data.chat.dataset import Prompt
from etude.data.chat.given_prompts import Prompts
from etude.data.io.columns import ColumnChoice, choose_input_column
from etude.data.io.python_data import read_python_rows
from etude.data.io.rows import Row, format_names
from etude.data.text.masking import InfillTokens
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ConfigError, ModelError
from etude.hf.download import GENERATION_FILE
from etude.inference.embed import EmbedOptions, SentenceEncoder, Vectors
from etude.inference.fill import build_fill_pipeline
from etude.inference.generate import Sampling, generate, stream
from etude.inference.sentence_transformers import SentenceModules
from etude.inference.seq2seq import answer_prompts
from etude.model.config import SPEECH_DECODER
from etude.model.encoder_decoder import EncoderDecoder
from etude.model.networks import Network, TokenPredictor
from etude.tasks.base import Answer, Pipeline, TableSample, check_text, run_pipeline, sample_rows
from etude.tasks.cloze_scoring import build_cloze_pipeline
from etude.tasks.registry import find_task
from etude.tasks.replaced_tokens import TokenReplacement
from etude.tasks.reward import build_reward_pipeline, is_asked_for_rewards
from etude.utils.logging import logger, silenced


@dataclass(frozen=True)
class Model:
    """A trained model, ready for use, as `etude.load` returns it.

    Its public names are `network`, `tokenizer`, `source`, `generate`, `stream`, `predict` and `embed`.
    """

    network: Network = field(repr=False)
    tokenizer: Tokenizer = field(repr=False)
    source: str  # where it was loaded from
    # Finds a file that was saved with it, by its name within the model's folder.
    companion_file: Callable[[str], Path | None] = field(default=lambda name: None, repr=False)
    # Opens the scope that its methods log in.
    log_scope: Callable[[], AbstractContextManager[None]] = field(default=silenced, repr=False)
    # For ELECTRA's discriminator, while it is scored: how tokens are replaced for it to find.
    replacement: TokenReplacement | None = field(default=None, repr=False)

    @property
    def language_model(self) -> TokenPredictor:
        """The network, which must be one that predicts the next token."""
        return self._require(("causal", "infilling"), "predict the next token")

    @property
    def text_to_text_model(self) -> EncoderDecoder | None:
        """The network, if it is an encoder-decoder that reads text."""
        network = self.network
        return network if isinstance(network, EncoderDecoder) and not network.architecture.audio else None

    @property
    def masked_model(self) -> TokenPredictor:
        """The network, which must be a masked language model."""
        return self._require(("masked", "pairs"), "fill masks or label rows")

    @property
    def marks(self) -> InfillTokens | None:
        """The special tokens of an infilling model, which reads a text as one long blank; or else None."""
        return InfillTokens.of(self.tokenizer) if self.network.fills_blanks else None

    @property
    def max_tokens(self) -> int:
        """The most tokens of text that it reads at once."""
        context = self.network.architecture.context
        return context - 2 if self.network.fills_blanks else context

    def _require(self, kinds: tuple[str, ...], task: str) -> TokenPredictor:
        if self.network.kind not in kinds or not isinstance(self.network, TokenPredictor):
            raise ModelError(f"{self.source} is a {self.network.kind} model, and does not {task}.")
        return self.network

    @validate_arguments
    @torch.inference_mode()
    def generate(self, prompt: Any = "", *, text_column: Columns = None, **options: Any) -> Any:
        """Continue a text or a conversation. For a list, a table or several `samples`, return a list.

        A conversation is a list of messages, or a mapping with `messages` and `tools`. From an infilling
        model, a prompt with masks comes back whole, with them filled. The options are those of `etude
        generate`. A temperature of 0 is greedy.
        """
        sampling = self._sampling(options, self.generate)
        prompts = Prompts.of(prompt, ColumnChoice(text_column, "text_column"))

        def respond(each: list[Prompt]) -> Iterable[str]:
            if encoder_decoder := self.text_to_text_model:
                return answer_prompts(encoder_decoder, self.tokenizer, each, sampling)
            return (row.text for row in generate(self.language_model, self.tokenizer, each, sampling))

        with self.log_scope():
            answered = prompts.answer(respond, sampling.prompt_format(self.tokenizer), sampling.samples)
            return prompts.to_result([each.result for each in answered])

    @validate_arguments
    def stream(self, prompt: Any = "", **options: Any) -> Iterator[str]:
        """Yield one continuation as it is generated, in pieces of whole characters."""
        sampling, prompts = self._sampling(options, self.stream), Prompts.of(prompt)
        if prompts.listed or sampling.samples > 1:
            raise ConfigError("Only one sample can be streamed, of one prompt.")
        if self.text_to_text_model:  # whose beam search knows no word for sure before its last
            return iter([self.generate(prompt, **options)])
        (formatted,) = prompts.formatted(sampling.prompt_format(self.tokenizer))
        with self.log_scope():
            return stream(self.language_model, self.tokenizer, formatted or "", sampling)

    @validate_arguments
    def predict(
        self,
        rows: Any,
        *,
        text_column: Columns = None,
        choice_column: Columns = None,
        audio_column: str | None = None,
        language: str | None = None,
    ) -> list[Answer]:
        """Return, for each text, path of a recording or row of a table, what `etude predict` adds to it."""
        table, text = self._read(rows, "rows", text_column, audio_column)
        if not table:
            return []
        choices = ColumnChoice(choice_column, "choice_column")
        predictor = self.predictor(TableSample(sample_rows(table), text, choices, language))
        with self.log_scope():
            return [answer for _, answer in run_pipeline(predictor, table)]

    @validate_arguments
    def embed(
        self, texts: Any, *, text_column: Columns = None, audio_column: str | None = None, **options: Any
    ) -> Vectors | list[Vectors]:
        """Embed texts or recordings as [rows, hidden], or with `pooling="none"` as [tokens, hidden] each."""
        settings = parse_options(EmbedOptions, options, self.embed)
        table, named = self._read(texts, "texts", text_column, audio_column)
        if not table:
            return []
        embedder = self.embedder(sample_rows(table), named, settings)
        with self.log_scope():
            return settings.stack([own for _, own in run_pipeline(embedder, table)])

    def predictor(self, sample: TableSample) -> Pipeline[Answer]:
        """Return the pipeline that answers for a table, whose first rows show what its columns mean."""
        network = self.network
        if not network.architecture.audio:
            check_text(sample.rows, sample.text)
        if sample.language and network.architecture.body != SPEECH_DECODER:
            raise ConfigError(f"A language is for Whisper, and {self.source} is {network.architecture.body}.")
        if is_asked_for_rewards(network, sample):
            return build_reward_pipeline(network, self.tokenizer, sample)
        if task := find_task(network.kind, network.architecture):
            return task.pipeline(network, self.tokenizer, sample)
        if network.cloze is not None:
            return build_cloze_pipeline(network, self.tokenizer, sample)
        filler = self.language_model if network.fills_blanks else self.masked_model
        return build_fill_pipeline(filler, self.tokenizer, sample)

    def embedder(
        self, sample: Sequence[Row], named: ColumnChoice, settings: EmbedOptions
    ) -> Pipeline[Vectors]:
        """Return the pipeline that embeds the rows of a table, of which `sample` shows the columns."""
        encoder = self.sentence_encoder(settings)
        modules = self._sentence_modules if encoder else None
        if modules and modules.prompts and not (modules.prompt or settings.prompt):
            logger.warning(
                f"no prompt is used, though the model has {format_names(modules.prompts)}; see --prompt"
            )
        if settings.prompt and not (modules and modules.find_prompt(settings.prompt)):
            is_own = settings.uses_model_pooling(self.network.architecture)
            cause = "the model lists none" if is_own else "--pooling and --layer use none"
            logger.warning(f"no {settings.prompt} prompt goes before the texts, since {cause}")
        return settings.embedder(self.network, self.tokenizer, sample, named, encoder)

    def sentence_encoder(self, settings: EmbedOptions) -> SentenceEncoder | None:
        """Return what gives a sentence-transformers model's own vectors, if the settings ask for those."""
        modules = self._sentence_modules if settings.uses_model_pooling(self.network.architecture) else None
        if modules and settings not in self._sentence_encoders:
            self._sentence_encoders[settings] = SentenceEncoder(
                self.network, self.tokenizer, modules, settings
            )
        return self._sentence_encoders.get(settings)

    @cached_property
    def _sentence_encoders(self) -> dict[EmbedOptions, SentenceEncoder]:
        return {}  # setting one up takes longer than embedding a sentence

    @cached_property
    def _sentence_modules(self) -> SentenceModules | None:
        if self.network.inheritance:  # as the network of a run has, which is in no folder yet
            return SentenceModules.inherited(self.network.inheritance, self.source)
        return SentenceModules.read(self.companion_file, self.source)

    @cached_property
    def _generation_file(self) -> Path | None:
        return self.companion_file(GENERATION_FILE)  # for a hub model, finding it is a request to the hub

    def _sampling(self, options: dict[str, Any], method: Callable[..., Any]) -> Sampling:
        sampling = parse_options(Sampling, options, method)
        with self.log_scope():
            return sampling if self.text_to_text_model else sampling.for_model(self._generation_file)

    def _read(
        self, data: Any, called: str, text: Columns, audio: str | None
    ) -> tuple[list[Row], ColumnChoice]:
        named = choose_input_column(text, audio, ("text_column", "audio_column"))
        column = (*named.names, AUDIO if self.network.architecture.audio else "text")[0]
        entries = [data] if isinstance(data, str | os.PathLike) else data
        return list(read_python_rows(entries, called, column)), named
