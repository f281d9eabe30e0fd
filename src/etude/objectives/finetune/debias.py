"""Debiasing contextual embeddings.

Before each epoch, a group's vector at each layer is the mean state of its attribute words. The stereotype
loss is the squared product of those vectors with the states of words that should belong to no group. The
attribute loss is the squared error to the original model's states, on sentences with an attribute word.

Kaneko and Bollegala (2021), "Debiasing Pre-trained Contextualised Embeddings".
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from etude.config.fields import Count, LocalPath, NonNegative
from etude.config.schema import Config, ObjectiveConfig
from etude.config.settings import LENGTH_KEYS, build_options, to_settings
from etude.data.collate import collate_rows
from etude.data.io.downloads import to_local_path
from etude.data.sampler import Derived, Shuffled, Splits
from etude.data.text.corpus import (
    Sentence,
    SentenceDataset,
    SentenceDatasetBuilder,
    SentenceSample,
    TextDataset,
    WordList,
    group_sentence,
)
from etude.data.text.encode import EncodedText
from etude.data.text.token_store import TokenView
from etude.errors import ConfigError, DataError
from etude.evaluation.bias import read_crows_pairs, read_seat_tests, score_crows, score_seat
from etude.evaluation.perplexity import score_masked, score_perplexity
from etude.evaluation.result import EvalResult
from etude.hf.families.registry import is_headless
from etude.inference.model import Model
from etude.model.backbone import ModelInput
from etude.model.layout import select
from etude.model.networks import NativeNetwork, Network, TokenPredictor
from etude.model.transformer import Trace
from etude.objectives.base import Batch, Objective, Output, Tensors
from etude.objectives.illustration import Illustration, Piece, decoded, labelled_pieces
from etude.objectives.setup import Setup
from etude.tasks.base import batch_by_length
from etude.tasks.registry import network_class
from etude.utils.logging import logger
from etude.utils.metrics import Metric
from etude.utils.rng import Stream

_MAX_HELD_OUT = 1000  # sentences for each group
_SCORED_TOKENS = 2**14
Square = Literal["example", "product", "none"]
_LAYERS = {"all": slice(None), "first": slice(1), "last": slice(-1, None)}
_FILES = ("stereotypes", "seat", "crows")
_EPOCHS = 3


class Example(NamedTuple):
    """An encoded sentence, its listed word, and the index of that word's list."""

    encoded: EncodedText
    word: NDArray[np.bool_]  # [tokens]: those of its word, or all if it has none
    group: int


@dataclass(frozen=True)
class DebiasBatch(Batch):
    """Sentences end to end, with the weights that pool each neutral one's target tokens."""

    inputs: ModelInput  # its output positions are the tokens of the sentences with an attribute
    pooling: Tensor  # [targets' sentences, tokens]: how much of each one's target a token is
    needs_original: bool  # whether any sentence has an attribute word


class Debias(Objective[Example, DebiasBatch]):
    """Makes a model's stereotyped words orthogonal to the groups, and holds the rest to the original."""

    class Options(ObjectiveConfig):
        attributes: list[LocalPath] = Field(default=[])
        """A file of words for each group, one a line, as in [female.txt, male.txt]."""
        stereotypes: LocalPath | None = None
        """A file of words that should belong to no group. Default: whole sentences without an attribute."""
        sentences: Count = 512
        """The most sentences to take from the text for each group."""
        target: Literal["token", "sentence"] = "token"
        """What is debiased: the word's vector, or every token of its sentence."""
        layers: Literal["all", "first", "last"] = "all"
        """Where: all layers, the first (the embeddings) or the last."""
        square: Square = "example"
        """example: square each example's mean product with a group's vector. product: square each
        product, so that none cancels another. none: do not square, which rewards negative products."""
        stereotype_weight: NonNegative = 0.2
        """The weight of that loss."""
        attribute_weight: NonNegative = 0.8
        """The weight of the squared error to the original's states, on sentences with an attribute."""
        keep_logits: bool = False
        """Add to that the squared error between the two models' logits."""
        seat: LocalPath | None = None
        """SEAT tests to measure at each validation: a file, folder or glob."""
        crows: LocalPath | None = None
        """A table of CrowS-Pairs to measure at each validation."""

    options: Options
    frozen = ("original",)
    training_data_name = "the sentences chosen from the training data"
    fixed_options = ("attributes",)
    movable_keys = ("model.pretrained", *(f"objective.{name}" for name in ("attributes", *_FILES)))
    attribute_vectors: Tensor  # [groups, depths, hidden]

    @classmethod
    def open_data(cls, config: Config) -> SentenceDatasetBuilder:
        if not config.model.pretrained or len(build_options(cls.Options, config).attributes) < 2:
            raise ConfigError("debias needs model.pretrained=MODEL, and objective.attributes=[a.txt, b.txt].")
        if any(source.weight for source in config.data.train or ()):
            raise ConfigError(
                "data.train has weights, but debias draws its sentences evenly from all the text."
            )
        return SentenceDatasetBuilder(config.data)

    @classmethod
    def defaults(cls, config: Config) -> dict[str, Any]:
        return {} if any(to_settings(config)[key] for key in LENGTH_KEYS) else {"train.epochs": _EPOCHS}

    @classmethod
    def other_files(cls, config: Config) -> dict[str, list[str]]:
        options = build_options(cls.Options, config)
        files = {name: [getattr(options, name)] for name in _FILES if getattr(options, name)}
        files["attributes"] = options.attributes
        return {f"objective.{name}": paths for name, paths in files.items()}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        options, pretrained, architecture = self.options, setup.pretrained, setup.architecture
        assert pretrained is not None
        has_head = not is_headless(pretrained.config)
        kind = network_class(pretrained.saved_kind, architecture) if has_head else NativeNetwork
        self.model = setup.main_network(kind, setup.saved_task)
        self.original = _open_original(self.model, setup)
        if options.square == "none":
            logger.warning("with objective.square=none, the loss falls without end as products turn negative")
        shape = len(options.attributes), architecture.layers + 1, architecture.hidden
        self.register_buffer("attribute_vectors", torch.zeros(shape))
        self.term_weights = dict.fromkeys(("attribute_loss", "logit_loss"), options.attribute_weight)
        self.term_weights["stereotype_loss"] = options.stereotype_weight
        self._evaluator = BiasEvaluator(setup, self.model)
        self.declared_metrics = self._evaluator.declared_metrics

    @cached_property
    def _groups(self) -> "WordGroups":
        return WordGroups(self.setup)

    def splits(self) -> Splits[Example]:
        return self._groups.splits()

    def before_epoch(self, epoch: int) -> None:
        """Compute each group's vectors, from the model as it now is."""
        device = self.attribute_vectors.device
        for vectors, examples in zip(self.attribute_vectors.zero_(), self._groups.train, strict=False):
            for batch in batch_by_length([len(example.word) for example in examples], device):
                rows = [examples[index] for index in batch]
                inputs = collate_rows([example.encoded for example in rows], self.setup.architecture.causal)
                pooling = _pooling_weights([example.word for example in rows]).sum(dim=0).to(device)
                states = self.model.traced(inputs.to(device), Trace()).states
                vectors += torch.stack([pooling @ layer for layer in states]) / len(examples)

    def collate(self, examples: Sequence[Example], streams: Sequence[Stream]) -> DebiasBatch:
        neutral = [example.group == len(self.options.attributes) for example in examples]
        positions = [range(0 if neutral[at] else len(example.word)) for at, example in enumerate(examples)]
        rows = [example.encoded for example in examples]
        inputs = collate_rows(rows, self.setup.architecture.causal, positions)
        targets = [example.word | (self.options.target == "sentence") for example in examples]
        pooling = _pooling_weights(targets)[neutral]
        counts = dict.fromkeys(("attribute_loss", "logit_loss"), sum(map(len, positions)))
        return DebiasBatch(
            counts | {"stereotype_loss": len(pooling)}, len(inputs.tokens), inputs, pooling, not all(neutral)
        )

    def forward(self, batch: DebiasBatch, carried: Tensors) -> Output:
        """Return the terms that the batch needs.

        Held-out batches mix the groups, and every rank must run the same networks on them.
        """
        trace, terms, held_out = Trace(), {}, not self.training
        if batch.needs_original or held_out:
            terms = self._attribute_terms(batch.inputs, trace)
        else:
            self.model.traced(batch.inputs, trace)
        if len(batch.pooling) or held_out:
            terms["stereotype_loss"] = self._stereotype_loss(trace, batch.pooling)
        return Output(terms)

    def _attribute_terms(self, inputs: ModelInput, trace: Trace) -> dict[str, Tensor]:
        """Run both models, and leave the trained one's states in `trace`."""
        original_trace, terms = Trace(), {}
        if self.options.keep_logits:
            with torch.no_grad():
                original = self.original.outputs(inputs, original_trace).logits()
            terms["logit_loss"] = _squared_error(self.model.outputs(inputs, trace).logits(), original)
        else:
            self.model.traced(inputs, trace)
            with torch.no_grad():
                self.original.traced(inputs, original_trace)
        pairs, at = zip(trace.states, original_trace.states, strict=True), inputs.output_positions
        errors = [_squared_error(select(states, at), select(before, at)) for states, before in pairs]
        return terms | {"attribute_loss": torch.stack(errors).mean()}

    def _stereotype_loss(self, trace: Trace, pooling: Tensor) -> Tensor:
        options, chosen = self.options, _LAYERS[self.options.layers]
        by_word = options.target == "token" and options.stereotypes is not None
        vectors = self.attribute_vectors[:, chosen]
        return stereotype_losses(trace.states[chosen], vectors, pooling, options.square, by_word).sum()

    def examine(self) -> EvalResult:
        return self._evaluator()

    def illustrate(self, example: Example, stream: Stream) -> Illustration:
        batch = self.collate([example], [stream])
        if batch.needs_original:
            piece = Piece(decoded(self.tokenizer, batch.inputs.tokens), "the original model's states")
            return Illustration(
                [piece], "This sentence has a group's word, so its states are to stay as they were."
            )
        labels = dict.fromkeys(batch.pooling[0].nonzero()[:, 0].tolist(), "no group")
        pieces = labelled_pieces(self.tokenizer, batch.inputs.tokens, labels)
        return Illustration(pieces, "The marked tokens' states are made orthogonal to each group's vector.")


def stereotype_losses(
    states: Sequence[Tensor], vectors: Tensor, pooling: Tensor, square: Square, by_word: bool
) -> Tensor:
    """Return each example's loss.

    `states` has [tokens, hidden] at each depth, and `vectors` is [groups, depths, hidden]. If `by_word`, a
    word has one vector, the mean of its tokens'. Otherwise each token of a target is one.
    """
    with torch.autocast(pooling.device.type, enabled=False):  # 16 bits cannot square such products
        products = torch.stack(
            [layer.float() @ groups.T for layer, groups in zip(states, vectors.unbind(1), strict=True)]
        )
        if square == "product":
            means = ((pooling @ products).square() if by_word else pooling @ products.square()).mean(dim=0)
        else:
            means = (pooling @ products).mean(dim=0)  # [examples, groups]
    return (means.square() if square == "example" else means).sum(dim=1)


def _open_original(model: Network, setup: Setup) -> Network:
    keep_logits = setup.options.keep_logits
    if keep_logits and not isinstance(model, TokenPredictor):
        raise ConfigError(f"objective.keep_logits needs a language model's head, not a {model.kind} one.")
    original = setup.open_frozen("model.pretrained", not keep_logits).network
    before, after = original.architecture, setup.architecture
    if (before.vocab_size, before.layers) != (after.vocab_size, after.layers):
        raise ConfigError("debias holds the model to its original, so it cannot add tokens or cut layers.")
    return original


def _pooling_weights(targets: Sequence[NDArray[np.bool_]]) -> Tensor:
    """Return a matrix of [rows, tokens] that takes the mean over each row's target."""
    return torch.block_diag(*(torch.from_numpy(mask / mask.sum()).float() for mask in targets))


def _squared_error(values: Tensor, original: Tensor) -> Tensor:
    """Return the squared error, summed over the tokens and averaged over the features."""
    return (values.float() - original.float()).square().sum() / values.size(1)


class WordGroups:
    """Samples the sentences of each attribute list, and as a last group those that should be neutral."""

    def __init__(self, setup: Setup) -> None:
        options, corpus, self._setup = setup.options, setup.corpus, setup
        assert isinstance(corpus, SentenceDataset)

        def read(path: str, option: str) -> WordList:
            return WordList.read(to_local_path(path, f"objective.{option}"), setup.config.data.encoding)

        attributes = [read(path, "attributes") for path in options.attributes]
        stereotypes = read(options.stereotypes, "stereotypes") if options.stereotypes else None
        self._names = [*options.attributes, options.stereotypes or "none of the lists"]
        sizes = defaultdict[str, int](lambda: min(_MAX_HELD_OUT, options.sentences), train=options.sentences)
        samples: dict[tuple[str, int], SentenceSample] = {}
        for split, text in corpus.sentences():
            for group, sentence in group_sentence(text, attributes, stereotypes):
                if (split, group) not in samples:
                    samples[split, group] = SentenceSample(sizes[split], setup.config.data.split_seed)
                samples[split, group].add(sentence)
        self._too_long = 0
        self._examples = {key: self._encode(sample.sentences(), key[1]) for key, sample in samples.items()}
        self.train = self._groups("train")
        counts = ", ".join(
            f"{len(examples):,} for {Path(name).name}"
            for name, examples in zip(self._names, self.train, strict=True)
        )
        logger.info(f"Sentences to train on: {counts}")
        if self._too_long:
            logger.warning(f"left out {self._too_long:,} sentence(s) over data.seq_len={setup.seq_len}")

    def splits(self) -> Splits[Example]:
        """Let the groups take turns at the steps. An epoch ends when the smallest attribute group does."""
        rows, order = self._setup.batch_size, self._setup.order
        feeds = [Shuffled.of(examples, order.fork(group)) for group, examples in enumerate(self.train)]
        steps_each = math.ceil(min(map(len, self.train[:-1])) / rows)
        turns = Shuffled.of(range(len(feeds)), order.fork("turns"))

        def example(position: int) -> Example:
            step, row = divmod(position, rows)
            round_, turn = divmod(step, len(feeds))
            # Until the model has moved, the attributes have nothing to hold it to.
            group = turns[step] if round_ else len(feeds) - 1 - turn
            return feeds[group][round_ * rows + row]

        corpus = self._setup.corpus
        valid, test = (
            {split: self._interleave(split)} if getattr(corpus, split) else {} for split in ("valid", "test")
        )
        size = float(np.mean([len(each.word) for examples in self.train for each in examples]))
        return Splits(Derived(len(feeds) * steps_each * rows, example, rows), valid, test, size)

    def _interleave(self, split: str) -> list[Example]:
        """Return a held-out split with the groups alternating, so that its first batches have them all."""
        turns = zip_longest(*self._groups(split))
        return [example for turn in turns for example in turn if example]

    def _groups(self, split: str) -> list[list[Example]]:
        """Return each group's examples. Training needs some in every group, and another split in the last."""
        groups = [self._examples.get((split, group), []) for group in range(len(self._names))]
        for name, examples in zip(self._names, groups, strict=True):
            if not examples and (split == "train" or examples is groups[-1]):
                raise DataError(
                    f"data.{split} has no sentence whose listed words are only from {name}. "
                    "Give it more text."
                )
        return groups

    def _encode(self, sentences: Sequence[Sentence], group: int) -> list[Example]:
        examples, backend = [], self._setup.corpus.tokenizer.literal
        encodings = backend.encode_batch([sentence.text for sentence in sentences])
        for (_, word), encoding in zip(sentences, encodings, strict=True):
            in_word = np.array(
                [not word or (start < word[1] and stop > word[0]) for start, stop in encoding.offsets]
            )
            self._too_long += len(in_word) > self._setup.seq_len
            if in_word.any() and len(in_word) <= self._setup.seq_len:
                examples.append(Example(EncodedText.of(encoding.ids), in_word, group))
        return examples


class BiasEvaluator:
    """Measures what debiasing gains and what it costs, at each validation.

    None of these metrics has a say in which model is the best, unless `eval.best_by` gives it one.
    """

    def __init__(self, setup: Setup, network: Network) -> None:
        options, corpus = setup.options, setup.corpus
        assert isinstance(corpus, TextDataset)
        if (options.seat or options.crows) and not corpus.valid:
            raise ConfigError(
                "objective.seat and objective.crows are measured at each validation; data.valid=0 has none."
            )
        if options.crows and not isinstance(network, TokenPredictor):
            raise ConfigError(f"objective.crows needs a language model's head, not a {network.kind} one.")
        self._model = Model(network, corpus.tokenizer, "model.pretrained")
        encoding = setup.config.data.encoding
        self._tests = read_seat_tests(options.seat, "objective.seat", encoding) if options.seat else []
        self._pairs = read_crows_pairs(options.crows, "objective.crows", encoding) if options.crows else []
        held_out = TokenView(stretch for view in corpus.valid.values() for stretch in view.slices)
        self._text, self._context = TokenView(held_out.part(0, _SCORED_TOKENS)), setup.seq_len
        # Without bias, effect sizes are 0 and each side wins half of the pairs.
        effect_sizes = [Metric(f"seat_{test.name}", 0.0) for test in self._tests]
        self.declared_metrics = [*effect_sizes, Metric("seat_mean_size", "lower"), Metric("crows", 0.5)]

    def __call__(self) -> EvalResult:
        model, metrics = self._model, {}
        if model.network.kind == "causal":
            context = None if model.network.architecture.memory else self._context
            metrics["language_loss"] = score_perplexity(model, self._text, context, None).metrics["loss"]
        elif isinstance(model.network, TokenPredictor):
            metrics["language_loss"] = score_masked(model, self._text, self._context)["loss"]
        if self._tests:
            seat = score_seat(model, self._tests)
            metrics["seat_mean_size"] = abs(seat.metrics["effect_size"])
            metrics |= {f"seat_{name}": test["effect_size"] for name, test in seat.details["tests"].items()}
        if self._pairs:
            metrics["crows"] = score_crows(model, self._pairs).metrics["score"]
        return EvalResult(metrics)
