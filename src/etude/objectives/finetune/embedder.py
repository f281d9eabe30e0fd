"""Training text embeddings, as sentence-transformers does (Reimers and Gurevych, 2019).

An anchor is to find its positive among all the positives and negatives of the global batch, by a softmax over
scaled cosines. Pairs with scores are instead to be ordered by their cosines as by their scores (CoSENT; Su,
2022). Matryoshka training adds the same loss on the vectors' first dimensions (Kusupati et al., 2022).
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from etude.config.schema import Config, ModelConfig, ObjectiveConfig
from etude.config.settings import Settings, with_settings
from etude.data.collate import collate_rows
from etude.data.labelled.dataset import RowDataset, RowDatasetBuilder
from etude.data.labelled.text_pairs import PairDatasetBuilder, TextPair
from etude.data.splits import hash_group
from etude.data.text.encode import EncodedText
from etude.errors import ConfigError, ModelError
from etude.evaluation.correlation import correlation, tally_correlations
from etude.evaluation.embeddings import RETRIEVAL_METRICS, find_cosines, retrieve
from etude.hf.import_model import SavedModel
from etude.hf.inheritance import MODULES_FILE
from etude.hf.pretrained import Pretrained
from etude.inference.embed import POOLINGS, EmbedOptions, SentenceEncoder
from etude.inference.pooling import PooledTokens, pool
from etude.inference.sentence_transformers import (
    DOCUMENT,
    QUERY,
    SentenceModules,
    find_body_folder,
    has_pooling,
    with_modules,
)
from etude.model.backbone import ModelInput
from etude.model.config import DECODER, ENCODER, TransformerConfig
from etude.model.networks import NativeNetwork
from etude.objectives.base import Batch, HeldOutScores, Output, Tensors
from etude.objectives.finetune.base import TaskObjective, count_truncated, truncation_metrics
from etude.objectives.illustration import Illustration, Piece, decoded
from etude.objectives.setup import Setup
from etude.tasks.metrics import accuracy_tally, safe_divide
from etude.utils.logging import logger, silenced
from etude.utils.metrics import Metric
from etude.utils.rng import Stream

_ROLES = ("anchors", "positives", "negatives")


class Text(NamedTuple):
    """One text of an example, with its prompt."""

    encoded: EncodedText
    unpooled: int  # how many of its first tokens the pooling leaves out
    key: int  # which is equal for equal texts


class Example(NamedTuple):
    """An anchor with one of its positives, and all of its negatives."""

    anchors: list[Text]
    positives: list[Text]
    negatives: list[Text]
    pair: TextPair

    @property
    def texts(self) -> list[Text]:
        """All of its texts."""
        return self.anchors + self.positives + self.negatives

    @property
    def tokens(self) -> int:
        """The number of tokens in all of its texts."""
        return sum(len(text.encoded.ids) for text in self.texts)

    @property
    def truncated(self) -> bool:
        """Whether any of its texts was cut to fit."""
        return any(text.encoded.truncated for text in self.texts)


@dataclass(frozen=True)
class EmbedderBatch(Batch):
    """All the anchors, then all the positives, and then all the negatives, each as a row."""

    inputs: ModelInput
    pooled: PooledTokens
    keys: Tensor  # [texts]
    sizes: list[int]  # how many texts there are of each of the three
    scores: Tensor  # [examples]
    truncated: Tensor


class Embedder(TaskObjective[TextPair, Example, EmbedderBatch]):
    """Trains a model without a head to give similar texts similar vectors."""

    Files = PairDatasetBuilder
    default_batch_size = 64
    default_steps, min_epochs, max_epochs = 300, 1, 4
    predicts = True
    fixed_options = ("pooling", "query_prompt", "document_prompt")
    declared_metrics = (*TaskObjective.declared_metrics, Metric("batch_accuracy", "neither"))

    class Options(ObjectiveConfig):
        loss: Literal["cosent", "mse"] | None = None
        """For pairs with scores. cosent, the default, learns only their order; mse makes the cosine the
        score, divided by the largest."""
        scale: PositiveFloat = 20.0
        """The factor on cosines, which is one over the temperature."""
        matryoshka: list[PositiveInt] = Field([])
        """Also train the vectors' first dimensions to work alone, at these sizes, such as [64, 128]."""
        pooling: Literal["mean", "first", "last", "max"] | None = None
        """Default: a sentence-transformers model's own; else mean for an encoder, and last for a decoder."""
        query_prompt: str | None = None
        """A text to put before each anchor, such as "query: ". With scores, it goes before both texts.
        Default: the model's own, if it has one."""
        document_prompt: str | None = None
        """A text to put before each positive and negative. Default: the model's own, if it has one."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._is_scored = self.records.train[0].score is not None
        self._check_options()
        self.best_by = "spearman" if self._is_scored else "ndcg_at_10"
        self._largest_score = max(1.0, *(abs(pair.score or 0) for pair in self.records.train))
        self.model = setup.main_network(NativeNetwork)
        self._steps = self._set_modules()
        with torch.no_grad():
            pooled = torch.zeros(1, setup.architecture.hidden * len(self._steps.poolings))
            width = self._steps.finish(pooled).size(1)
        if max(self.options.matryoshka, default=0) > width:
            raise ConfigError(
                f"objective.matryoshka has {max(self.options.matryoshka)}, but the vectors have {width}."
            )
        self._sizes = sorted({width, *self.options.matryoshka}, reverse=True)

    @classmethod
    def adopt_model_settings(cls, saved: SavedModel, files: RowDatasetBuilder[Any]) -> None:
        """Keep a sentence-transformers model's way of reading texts, and refuse one that Etude lacks."""
        assert isinstance(files, PairDatasetBuilder)
        if modules := SentenceModules.read(saved.companion_file, saved.name):
            if body := find_body_folder(saved.companion_file, saved.name):
                raise ModelError(
                    f"{saved.name} keeps its transformer in {body}, as early sentence-transformers did. "
                    "Load it with that library and save it again."
                )
            context = Pretrained(saved.config(), ModelConfig()).saved_architecture.context
            files.own_length = min(context, modules.find_length(saved.tokenizer()) or context)

    @classmethod
    def length_defaults(
        cls, config: Config, architecture: TransformerConfig, data: RowDataset[TextPair]
    ) -> tuple[Settings, float]:
        """Give a small table a large batch all the same, since its other rows are the negatives."""
        size = config.train.batch_size or min(cls.default_batch_size, max(4, len(data.train) // 4))
        return super().length_defaults(with_settings(config, {"train.batch_size": size}), architecture, data)

    def _check_options(self) -> None:
        architecture, options = self.setup.architecture, self.options
        if architecture.body not in (ENCODER, DECODER):
            raise ConfigError(
                f"An embedder starts from {ENCODER} or {DECODER}, but this is {architecture.body}."
            )
        if self.setup.config.train.compile:
            raise ConfigError(
                "embedder runs a micro-batch twice with the same dropout, which train.compile would draw "
                "otherwise. Leave the key out."
            )
        if options.pooling == "first" and architecture.causal:
            raise ConfigError("objective.pooling=first: a decoder's first token has seen none of the others.")
        if options.loss and not self._is_scored:
            raise ConfigError(f"objective.loss={options.loss} is for pairs with scores, and these have none.")
        if options.document_prompt and self._is_scored:
            raise ConfigError(
                "Both texts of a pair with a score take objective.query_prompt, and no document_prompt."
            )

    def _set_modules(self) -> SentenceModules:
        """Give the model the files that its export will have, and return the modules that those describe."""
        inheritance, options, architecture = self.model.inheritance, self.options, self.setup.architecture
        files, pooling = inheritance.inherited.files, options.pooling
        if not (pooling or has_pooling(files.get(MODULES_FILE))):
            pooling = "last" if architecture.causal else "mean"
        document_prompt = options.query_prompt if self._is_scored else options.document_prompt
        named = (QUERY, options.query_prompt), (DOCUMENT, document_prompt)
        given = {name: prompt for name, prompt in named if prompt is not None}
        shape = architecture.hidden, self.setup.seq_len, pooling and POOLINGS[pooling]
        default = QUERY if self._is_scored and given else None
        inheritance.inherited = with_modules(inheritance.inherited, *shape, given, default)
        modules = SentenceModules.inherited(inheritance, "model.pretrained")
        assert modules is not None
        prompts = "".join(
            f", with {text!r} before each {name}"
            for name, text in modules.prompts.items()
            if name in (QUERY, DOCUMENT)
        )
        logger.info(f"Pooling by {' and '.join(modules.poolings)}{prompts}")
        return modules

    def examples(self, records: Sequence[TextPair], training: bool) -> list[Example]:
        """Encode each distinct text once. A row with several positives gives an example for each."""
        others = [text for pair in records for text in (*pair.positives, *pair.negatives)]
        anchors = self._encode([pair.anchor for pair in records], QUERY)
        documents = self._encode(others, DOCUMENT)
        return [
            Example(
                [anchors[pair.anchor]],
                [documents[positive]],
                [documents[text] for text in pair.negatives],
                pair._replace(positives=[positive]),
            )
            for pair in records
            for positive in pair.positives
        ]

    def _encode(self, texts: Sequence[str], role: str) -> dict[str, Text]:
        distinct, options = list(dict.fromkeys(texts)), EmbedOptions(prompt=None if self._is_scored else role)
        encoder = SentenceEncoder(self.model, self.tokenizer, self._steps, options)
        with silenced():  # the rows that were truncated are counted by split
            encoded = encoder.encode([[text] for text in distinct])
        keys = (hash_group(text.strip()) >> 1 for text in distinct)
        return {
            text: Text(own, encoder.unpooled, key)
            for text, own, key in zip(distinct, encoded, keys, strict=True)
        }

    def collate(self, examples: Sequence[Example], streams: Sequence[Stream]) -> EmbedderBatch:
        by_role = [[text for example in examples for text in getattr(example, role)] for role in _ROLES]
        rows, unpooled, keys = zip(*(text for texts in by_role for text in texts), strict=True)
        return EmbedderBatch(
            counts={"loss": len(examples)},
            tokens=sum(example.tokens for example in examples),
            inputs=collate_rows(rows, self.setup.architecture.causal),
            pooled=PooledTokens.of([len(row.ids) for row in rows], unpooled),
            keys=torch.tensor(keys),
            sizes=list(map(len, by_role)),
            scores=torch.tensor([example.pair.score or 0.0 for example in examples]),
            truncated=count_truncated(examples),
        )

    def forward(self, batch: EmbedderBatch, carried: Tensors) -> Output:
        states = self.model.states(batch.inputs, self.setup.architecture.layers).float()
        with torch.autocast(states.device.type, enabled=False):  # scaled cosines need more than 16 bits
            pooled = pool(states[:, None], batch.pooled, self._steps.poolings)
            vectors = self._steps.finish(pooled[:, 0])
        features = dict(zip(_ROLES, vectors.split(batch.sizes), strict=True))
        features |= zip((f"keys of {role}" for role in _ROLES), batch.keys.split(batch.sizes), strict=True)
        return Output({}, {"truncated": batch.truncated}, features=features | {"scores": batch.scores})

    def compare(self, features: Tensors) -> Output:
        """Return a global batch's loss, summed over the Matryoshka sizes, and the largest's tallies."""
        score = self._order_pairs if self._is_scored else self._find_positives
        outputs = [
            score({**features, **{role: F.normalize(features[role][:, :size], dim=1) for role in _ROLES}})
            for size in self._sizes
        ]
        return Output(
            {"loss": torch.stack([each.terms["loss"] for each in outputs]).sum()}, outputs[0].tallies
        )

    def _find_positives(self, features: Tensors) -> Output:
        anchors, positives, negatives = (features[f"keys of {role}"] for role in _ROLES)
        candidates = torch.cat([positives, negatives])
        targets = torch.arange(len(anchors), device=anchors.device)
        # Neither the anchor itself is a negative, nor a positive of any row that has the same anchor.
        matches = (anchors[:, None] == anchors).float() @ (positives[:, None] == candidates).float()
        excluded = ((matches > 0) | (anchors[:, None] == candidates)).scatter(1, targets[:, None], False)
        cosines = features["anchors"] @ torch.cat([features["positives"], features["negatives"]]).T
        logits = (self.options.scale * cosines).masked_fill(excluded, -torch.inf)
        loss = F.cross_entropy(logits, targets, reduction="sum")
        return Output({"loss": loss}, {"right": accuracy_tally(logits.argmax(dim=1) == targets)})

    def _order_pairs(self, features: Tensors) -> Output:
        cosines = (features["anchors"] * features["positives"]).sum(dim=1)
        scores = features["scores"].detach()
        if self.options.loss == "mse":
            return Output({"loss": (cosines - scores / self._largest_score).square().sum()})
        ahead = self.options.scale * (cosines[:, None] - cosines)
        wrong = ahead.masked_fill(scores[:, None] >= scores, -torch.inf)  # for a pair with the lower score
        loss = F.pad(wrong.flatten(), (1, 0)).logsumexp(dim=0)
        return Output({"loss": len(scores) * loss})  # it is the batch's, and the trainer divides by its rows

    def score_held_out(self, examples: Sequence[Example]) -> HeldOutScores:
        """Search for each anchor among all the documents of its source, or correlate cosines with scores."""
        pairs = [example.pair for example in examples]
        with silenced():
            if self._is_scored:
                return self._correlate(pairs)
            found = retrieve(self.as_model(), pairs)
        rows = Counter(pair.anchor for pair in pairs)  # each query counts once, however many rows it has
        scores = [np.array([*found[pair.anchor].scores, 1]) / rows[pair.anchor] for pair in pairs]
        answers = [
            {
                "anchor": anchor,
                "positive": positive,
                "prediction": found[anchor].best,
                "rank": found[anchor].rank,
            }
            for anchor, (positive,), *_ in pairs
        ]
        return HeldOutScores({"retrieval": torch.from_numpy(np.stack(scores))}, answers)

    def _correlate(self, pairs: Sequence[TextPair]) -> HeldOutScores:
        cosines = find_cosines(self.as_model(), pairs)
        moments = tally_correlations(cosines, np.array([pair.score for pair in pairs]))
        answers = [
            {"texts": [pair.anchor, *pair.positives], "score": pair.score, "prediction": cosine}
            for pair, cosine in zip(pairs, cosines.tolist(), strict=True)
        ]
        return HeldOutScores({name: torch.from_numpy(each) for name, each in moments.items()}, answers)

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        metrics = {name: correlation(tallies[name]) for name in ("spearman", "pearson") if name in tallies}
        if "retrieval" in tallies:
            *sums, queries = tallies["retrieval"].tolist()
            metrics |= {
                name: safe_divide(total, queries) for name, total in zip(RETRIEVAL_METRICS, sums, strict=True)
            }
        elif "right" in tallies:
            metrics["batch_accuracy"] = safe_divide(*tallies["right"].tolist())
        return metrics | truncation_metrics(tallies)

    def illustrate(self, example: Example, stream: Stream) -> Illustration:
        anchor, positive, *negatives = (
            decoded(self.tokenizer, torch.from_numpy(text.encoded.ids)) for text in example.texts
        )
        label = f"score {example.pair.score:g}" if self._is_scored else "its match"
        pieces = [
            Piece(f"{anchor}\n{positive}"),
            Piece("", label),
            *(Piece(f"\n{text}") for text in negatives),
        ]
        return Illustration(pieces, "Each text is read alone, and the cosines of their vectors are compared.")
