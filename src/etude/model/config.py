"""The config of the transformer, whose options cover every native family, of a task's head, and of LoRA."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from etude.config.schema import ModelConfig
from etude.errors import ConfigError
from etude.model.rotary import Rotary
from etude.utils.formatting import format_count

# The kinds of heads: see `etude.tasks`.
CLASSIFICATION, CHOICE, REWARD, TAGGING = "classification", "choice", "reward", "tagging"
QA, SEQ2SEQ, CTC, SPEECH_SEQ2SEQ = "qa", "seq2seq", "ctc", "speech_seq2seq"
SCORING_KINDS = (CHOICE, REWARD)  # their one output is a score, which only compares with others
# The kinds of bodies that a head can be put on, as messages call them.
ENCODER, DECODER, ENCODER_DECODER = "an encoder", "a decoder", "an encoder-decoder"
SPEECH_ENCODER, WAVE_ENCODER, SPEECH_DECODER = (
    "a speech encoder of Etude's",
    "a wav2vec2 model",
    "a Whisper model",
)
WAVE = "wave"  # the `features` of a model that makes its own from the waveform
MIX = "mix"  # for `layer`: a learned mixture of all the layers
LINEAR_BINS = 1025  # the frequencies in a frame of a linear spectrogram


@dataclass(frozen=True)
class TaskConfig:
    """What a head was trained to predict. It is saved with the model, so its fields' names are fixed."""

    kind: str
    labels: tuple[str, ...]  # one for each output, unless the head has `one_logit`
    problem: str = "single_label"
    text_columns: tuple[str, ...] = ()
    label_columns: tuple[str, ...] = ()
    choice_columns: tuple[str, ...] = ()
    audio_column: str | None = None
    layer: int | str | None = None  # of a speech model: the depth that its head reads, or MIX
    tag_names: tuple[str, ...] = ()  # for data that gives tags as numbers
    seq_len: int | None = None  # that the model was trained with
    # A regression head learns numbers near one, whatever the target's unit. Exporting merges these in.
    shift: float = 0.0
    scale: float = 1.0
    # These two show a later run whether its numbers are of the same kind as a regression's.
    target_range: tuple[float, ...] = ()  # the 5th and the 95th percentile
    whole_targets: bool = False
    numbered: bool = True  # False if the order of the labels comes from sorting their names
    one_logit: bool = False  # whether its two classes share one output: the log-odds of the second
    thresholds: tuple[float, ...] = ()  # the probability above which each of several labels is chosen
    answers_from: int = 0  # the number that its training data gave to a question's first choice
    segment_columns: tuple[str, ...] | None = None  # of a speech model: as data.segment_columns gave them
    max_answer_tokens: int | None = None  # the longest span that it points at
    abstains: bool = False  # whether it was trained on questions that have no answer
    prefix: str = ""  # what goes before each source text

    @property
    def outputs(self) -> tuple[str, ...]:
        """The name of each row of the head's weight."""
        return self.labels[-1:] if self.one_logit else self.labels

    @property
    def yes_or_no(self) -> bool:
        """Whether the head has one logit that is high for a yes, as a reranker's is."""
        # Only Etude records the columns of the labels. A lone score from elsewhere is taken for a reranker's.
        is_foreign_score = self.problem == "regression" and len(self.labels) == 1 and not self.label_columns
        return self.one_logit or self.kind in SCORING_KINDS or is_foreign_score


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """Everything that decides a model's structure. On the transformers backend it has only the sizes."""

    family: str
    vocab_size: int
    max_positions: int
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int

    causal: bool = True
    decoder_layers: int = 0  # of an encoder-decoder, whose `layers` are those of its encoder
    norm: Literal["layer", "rms", "offset_rms"] = "layer"  # the last multiplies by one plus its weight
    # On each branch's input, its output or both, with a final norm; or on each sum with the residual.
    norm_place: Literal["input", "output", "both", "sum"] = "input"
    embedding_norm: bool = False  # it takes the place of any norm on the first attention's input
    norm_eps: float = 1e-5
    norm_bias: bool = True  # of a layer norm
    qk_norm: bool = False
    qk_norm_spans_heads: bool = False  # it is over the whole projection, and not over each head
    positions: Literal["learned", "sinusoidal", "rotary", "relative"] = "learned"
    positions_after: int = -1  # RoBERTa counts them from after its pad id
    span_positions: bool = False  # a second embedding, of positions within the spans that fill blanks
    rotary_places: bool = False  # queries and keys also turn with both positions, which is learned far sooner
    memory: int = 0  # the tokens of earlier segments that each layer keeps
    token_types: int = 0
    embedding_size: int | None = None  # if the embeddings are narrower than `hidden`
    rotary: Rotary = field(default_factory=Rotary)
    window: int | None = None  # a windowed layer's token sees those fewer than this many positions away
    windowed_layers: tuple[int, ...] = ()
    window_rotary: Rotary | None = None  # of the windowed layers, if they have their own
    unrotated_layers: tuple[int, ...] = ()
    activation: str = "gelu"
    head_activation: str | None = None  # of a masked head, if it has its own
    pooler_activation: str = "tanh"
    head_dense_bias: bool = True  # of a pooler, or the first layer of a masked head
    normed_pooler: bool = False  # every task's head begins with the dense layer and norm of a masked head
    pooling: Literal["cls", "mean"] = "cls"  # what an encoder's classifier reads
    gated_mlp: bool = False
    qkv_bias: bool = True
    attention_output_bias: bool = True
    mlp_bias: bool = True
    tie_embeddings: bool = True

    scales_lookups: bool = False  # token embeddings are multiplied by the square root of `hidden`
    embedding_scale: float = 1.0
    branch_scale: float = 1.0
    attention_scale: float | None = None  # on the scores, if not `attention_dim` to the power of -1/2
    attention_dim: int | None = None  # if not `head_dim`
    logit_divisor: float = 1.0

    experts: int = 0
    experts_per_token: int = 2
    expert_every: int = 1  # the last block of each run of this many has experts
    expert_ffn: int | None = None  # if not `ffn`
    normalise_gates: bool = True
    expert_capacity: float = 0.0  # in training, as a multiple of an even share; 0 for no limit

    embedding_dropout: float = 0.0
    residual_dropout: float = 0.0
    attention_dropout: float = 0.0
    attention_output_dropout: Literal["residual", "attention", "none"] = (
        "residual"  # whose probability it has
    )
    head_dropout: float | None = None  # before a task's head, if not `residual_dropout`
    task_dropouts: tuple[float, float] | None = None  # `head_dropouts`, where a saved model's class sets them

    # A speech model's tokens are frames of these features, which it projects instead of looking them up.
    features: str | None = None
    bands: int = 0
    deltas: int = 0
    normalise: bool = False
    stack: int = 1
    target: Literal["input", "linear"] = "input"  # the features that its head predicts

    task: TaskConfig | None = None

    @property
    def audio(self) -> bool:
        """Whether it is a speech model, which reads frames of features in place of token ids."""
        return self.features is not None

    @property
    def body(self) -> str:
        """The kind of body that it is, which decides the tasks that it can learn."""
        if self.decoder_layers:
            return SPEECH_DECODER if self.audio else ENCODER_DECODER
        if self.audio:
            return WAVE_ENCODER if self.features == WAVE else SPEECH_ENCODER
        return DECODER if self.causal else ENCODER

    @property
    def frame_dim(self) -> int:
        """The size of a speech model's input vectors."""
        return self.bands * (1 + self.deltas) * self.stack

    @property
    def target_dim(self) -> int:
        """The size of the vectors that a speech model predicts in pre-training."""
        return LINEAR_BINS * self.stack if self.target == "linear" else self.frame_dim

    @property
    def context(self) -> int:
        """The context length: the most tokens in a sequence."""
        return self.max_positions - self.positions_after - 1

    @property
    def reach(self) -> int:
        """The most tokens in a segment and its memory."""
        return self.context + self.memory

    @property
    def head_dropouts(self) -> tuple[float, float]:
        """The dropout of a task's head before its pooler, and before its output layer."""
        usual = self.residual_dropout if self.head_dropout is None else self.head_dropout
        return self.task_dropouts or (0.0, usual)

    @property
    def embedding_dim(self) -> int:
        """The size of a token's embedding, which is the hidden size unless `embedding_size` is set."""
        return self.embedding_size or self.hidden

    @property
    def score_scale(self) -> float:
        """The factor on attention scores."""
        return self.attention_scale or (self.attention_dim or self.head_dim) ** -0.5

    @property
    def rotary_switch(self) -> int | None:
        """The length, if any, past which a row's earlier tokens turn otherwise, and so have other keys."""
        length = self.rotary.switches_at
        return length if length and length < self.context else None

    def window_of(self, layer: int) -> int | None:
        """Return the sliding window of the block at this index, if it has one."""
        return self.window if layer in self.windowed_layers else None

    def rotary_of(self, layer: int) -> Rotary | None:
        """Return the rotary positions of the block at this index, if it has any."""
        if (self.positions != "rotary" and not self.rotary_places) or layer in self.unrotated_layers:
            return None
        return self.window_rotary if self.window_rotary and layer in self.windowed_layers else self.rotary

    def with_layers(self, kept: Sequence[int]) -> "TransformerConfig":
        """Return the config of a model of only these blocks, each with its own window and positions."""

        def renumber(layers: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(new for new, old in enumerate(kept) if old in layers)

        windowed, unrotated = renumber(self.windowed_layers), renumber(self.unrotated_layers)
        return replace(self, layers=len(kept), windowed_layers=windowed, unrotated_layers=unrotated)

    def has_experts(self, layer: int) -> bool:
        """Return whether the block at this index has a mixture of experts."""
        return self.experts > 0 and (layer + 1) % self.expert_every == 0

    def parameter_count(self) -> int:
        """Count the matrices and embeddings, with one MLP a block. Norms and biases add well under 1%."""
        heads = (3 if self.positions == "relative" else 2) * self.heads + 2 * self.kv_heads
        attention = self.hidden * self.head_dim * heads
        mlp = (3 if self.gated_mlp else 2) * self.hidden * self.ffn
        rows = self.vocab_size * (1 if self.tie_embeddings else 2)
        rows += self.max_positions * sum([self.positions == "learned", self.span_positions])
        return self.layers * (attention + mlp) + rows * self.embedding_dim


@dataclass(frozen=True, kw_only=True)
class LoRA:
    """The settings of a network's LoRA adapter, as its checkpoints store them."""

    rank: int
    alpha: float
    dropout: float
    targets: str | tuple[str, ...]  # as in model.lora.targets
    first_block: int = 0  # those below it get none
    trains_tables: bool = False  # whether the embedding and output layer train, as they must for added tokens
    base: str  # the model that it adapts
    token_ids: tuple[int, ...] = ()  # those whose rows train, in embeddings that are otherwise frozen
    # These come from an imported adapter. Names are those of `transformers`, without the prefix of the body.
    rslora: bool = False  # whether alpha is divided by the rank's square root, and not by the rank
    sizes: tuple[tuple[str, int, float], ...] = ()  # each target that has its own rank and alpha, with those
    trains_whole: tuple[str, ...] = ()  # tensors that the adapter holds in full


def with_expert_options(architecture: TransformerConfig, model: ModelConfig) -> TransformerConfig:
    """Apply the `model` keys about experts. Existing experts stay, but for how many a token goes to."""
    if architecture.experts:
        for option in ("experts", "expert_every"):
            given, own = getattr(model, option), getattr(architecture, option)
            if given not in (None, own):
                raise ConfigError(
                    f"model.{option}={given}, but model.pretrained has {own}. Leave the key out."
                )
    experts = architecture.experts or model.experts
    if not experts:
        for option in ("experts_per_token", "expert_every", "expert_capacity"):
            if getattr(model, option):
                raise ConfigError(f"model.{option} is for a mixture of experts. Set model.experts too.")
        return architecture
    per_token = model.experts_per_token or min(experts, architecture.experts_per_token)
    every = model.expert_every or architecture.expert_every
    if per_token > experts:
        available = format_count(experts, "expert")
        raise ConfigError(f"model.experts_per_token={per_token}, but the model has only {available}.")
    if every > architecture.layers:
        available = format_count(architecture.layers, "layer")
        raise ConfigError(f"model.expert_every={every}, but the model has only {available}.")
    return replace(
        architecture,
        experts=experts,
        experts_per_token=per_token,
        expert_every=every,
        expert_capacity=model.expert_capacity or 0.0,
    )
