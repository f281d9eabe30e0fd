"""Every config key, with its type, default and help.

A default of None means either "off" or "derived from the data and the model", as the key's help says.
`assembly/resolve.py` fills in the derived ones, which gives a `ResolvedConfig`.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from etude.config.eval_tasks import EvalTasks
from etude.config.fields import (
    ClassName,
    Count,
    Encoding,
    Fraction,
    Free,
    Interval,
    LocalPath,
    ModelName,
    Natural,
    NonNegative,
    OpenFraction,
    Positive,
    Section,
    join_revision,
    split_revision,
)

OWN_OBJECTIVE = "own"
BACKEND_FAMILY = "transformers"  # the model.family of a model that runs on the transformers backend


class SourceConfig(Section):
    """One source of data: a file, folder, glob or URL, with its weight in the mixture."""

    path: LocalPath
    weight: NonNegative | None = None
    name: str | None = None


def _as_sources(value: Any) -> Any:
    entries = value if isinstance(value, list | tuple) else [value]
    return [entry if isinstance(entry, dict | SourceConfig) else {"path": entry} for entry in entries]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _check_not_all_zero(weights: Iterable[float | None]) -> None:
    if all(weight == 0 for weight in weights):
        raise ValueError("should give some source a weight above 0")


def _check_sources(sources: list[SourceConfig]) -> list[SourceConfig]:
    _check_not_all_zero(source.weight for source in sources)
    return sources


def _check_weights(weights: dict[str, float]) -> dict[str, float]:
    _check_not_all_zero(weights.values())
    return weights


Columns = str | Annotated[list[str], Field(min_length=1)]
Texts = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_list)]
Sources = Annotated[
    list[SourceConfig], Field(min_length=1), BeforeValidator(_as_sources), AfterValidator(_check_sources)
]


class DataConfig(Section):
    """The `data` keys: what is read, and how it is split and cut into sequences."""

    train: Sources | None = None
    """A file, folder or glob; a list of them; or a list of {path, weight, name}, where weights are
    shares of tokens. Default: the reference text that ships with Python."""
    weights: Annotated[dict[str, NonNegative], AfterValidator(_check_weights)] | None = None
    """In a phase or a branch: other weights for the sources of data.train, by name, as in {web: 1, math: 3}.
    Each source goes on from where it was, and valid/loss follows these weights."""
    restart: bool | None = None
    """In a phase or a branch: shuffle the data anew, and read it from the start. Default: only for
    another data.seq_len."""
    valid: Sources | float | None = None
    """Validation data, or the fraction of data.train to hold out (0 for none). Default: a part
    that grows with the square root of the data, 3% of a megabyte; for a task, a tenth of the rows."""
    test: Sources | float | None = None
    """Data scored once, at the end, or the fraction of data.train to hold out for that."""
    limit: Count | None = None
    """For a quick trial: read at most this many rows of each source, held-out ones included. A task's rows
    are drawn at random; of a corpus it reads the first documents, or the first lines of a plain file."""
    seq_len: Annotated[Count, Field(ge=2)] | None = None
    """Tokens, or frames of audio, in a training sequence. Default: by the hidden size; for a task,
    what the model reads, up to 512."""
    encoding: Encoding | None = None
    """The encoding of text files that are not UTF-8 and have no byte-order mark, such as cp1252 for a CSV
    from Excel in Western Europe."""
    text_column: Columns | None = None
    """The column that holds a row's text; for a task, two make a pair. Default: `text`, or for a task
    the one that obviously does."""
    audio_column: str | None = None
    """The column that names a row's recording. Default: `audio`, or the one that obviously does."""
    segment_columns: Annotated[list[str], Field(max_length=2), BeforeValidator(_as_list)] | None = None
    """The columns that give a segment's start, and its end or duration, in seconds; [] reads recordings
    whole. Default: found by their names, such as start and end."""
    label_column: Columns | None = None
    """For a task, the column that holds a row's answer; several columns of 0 and 1 make it multi-label.
    Default: the one that obviously does."""
    group_column: str | None = None
    """Rows with the same value in this field stay on one side of every split."""
    documents: Literal["file", "paragraph", "line"] = "file"
    """What one document is in a plain text file: file, paragraph or line."""
    special_tokens: Literal["auto", "text"] = "auto"
    """auto: a document that begins or ends with a special token, such as <s>, was written by a template,
    and its special tokens are read as such. text: spelled out, they are always plain text."""
    packing: bool = True
    """Pack documents end to end into full sequences. If false, each is a sequence of its own; with
    data.documents=line, that trains line by line."""
    isolate_documents: bool | None = None
    """Keep attention and positions inside each document of a packed sequence. Default: on."""
    long_recordings: Literal["chunk", "crop"] | None = None
    """How training reads a recording of more than data.seq_len frames: chunk reads all of it, in equal
    pieces; crop reads one piece at random. Default: chunk, or for classify crop."""
    cache_features: Annotated[bool, Free] = True
    """Compute the features of audio once, into data.cache. If false, each batch computes its own."""
    split_seed: Natural = 0
    """Seeds the choice of held-out data, which `seed` does not affect."""
    confidential: bool = False
    """Keep samples of the data, and of what the model writes, out of messages, logs and reports."""
    cache: Annotated[LocalPath | None, Free] = None
    """The folder for tokenized data. Default: $ETUDE_CACHE, or ~/.cache/etude."""
    workers: Annotated[Count | None, Free] = None
    """Processes that tokenize files on each machine. Default: one for each core."""

    @field_validator("valid", "test", mode="wrap")
    @classmethod
    def _fraction_or_sources(cls, value: Any, handler: Any) -> Any:
        try:
            fraction = float(value)
        except (TypeError, ValueError):
            return handler(value)
        if not 0 <= fraction < 1:
            raise ValueError("should be a path, or a fraction from 0 to below 1")
        return fraction


class TokenizerConfig(Section):
    """The `tokenizer` keys: which one to take, or how to train one."""

    pretrained: ModelName | None = None
    """Use this model's tokenizer, or this tokenizer.json, instead of training one."""
    kind: Literal["bpe", "wordpiece"] = "bpe"
    """The tokenizer to train: bpe (byte-level) or wordpiece."""
    lowercase: bool = False
    """For wordpiece: drop case and accents."""
    vocab_size: Annotated[Count, Field(ge=257)] | None = None
    """The most tokens a trained tokenizer may have. Default: by the size of the data."""
    add_tokens: Texts = Field(default=[])
    """Strings that each become one more token."""


class LoraConfig(Section):
    """The `model.lora` keys."""

    rank: Count | None = None
    """Train a LoRA adapter of this rank, and keep the weights of model.pretrained frozen. Default: off,
    unless model.pretrained is an adapter, which then goes on training."""
    alpha: Positive | None = None
    """LoRA's update is scaled by alpha over the rank. Default: twice the rank."""
    dropout: Fraction = 0.0
    """Dropout on the input of the LoRA adapter."""
    targets: Literal["all", "attention"] | Annotated[Texts, Field(min_length=1)] = "all"
    """Which layers of each block get LoRA: all but the experts; attention; or a list of those words, of
    `experts`, and of names in `transformers`, such as [q_proj, v_proj]."""


class AudioConfig(Section):
    """The `model.audio` keys: the features that a speech model reads."""

    features: Literal["fbank", "mel", "precomputed"] | None = None
    """What a speech model reads. fbank: log-mel of 25 ms, every 10 ms. mel: of 50 ms, every 12.5 ms.
    precomputed: .npy files. Default, as for all of model.audio: a pretrained model's own; else the
    recipe's."""
    bands: Annotated[Count, Field(le=4096)] | None = None
    """Mel bands."""
    deltas: Annotated[Natural, Field(le=2)] | None = None
    """1 appends the bands' first derivatives, and 2 their second too."""
    normalise: bool | None = None
    """Standardise each feature within its utterance."""
    stack: Count | None = None
    """Read this many frames as one."""
    target: Literal["input", "linear"] | None = None
    """What pre-training restores: the input, or from mel features the linear spectrogram."""


class ModelConfig(Section):
    """The `model` keys: the shape of a new model, or how to adapt a pretrained one."""

    pretrained: ModelName | None = None
    """Start from this model's weights and tokenizer: a run, a checkpoint, a folder or a hub name."""
    revision: Annotated[str, Field(min_length=1)] | None = None
    """The branch, tag or commit of model.pretrained on the hub. Any model's name may carry one, as in
    OWNER/NAME@v1. Default: the latest."""
    family: str = "qwen3"
    """The architecture of a new model: qwen3, qwen2, llama, gpt2, bert, electra, glm, xl or speech. With
    model.pretrained it is that model's, unless `transformers` asks for that library's own code."""
    size: str | None = None
    """A published shape (base, large) or a parameter count (30m, 1b). model.layers, model.hidden and the
    like override it. Default: a model small enough to train in minutes on a CPU."""
    layers: Count | None = None
    """Transformer blocks. Default: by model.size."""
    keep_layers: Annotated[list[Natural], Field(min_length=1)] | None = None
    """Of model.pretrained's blocks, counted from 0, take only these."""
    hidden: Count | None = None
    """The hidden size. Default: by model.size."""
    heads: Count | None = None
    """Attention heads. Default: one for each 64 of model.hidden; below 256 for each 32, and from 2,048
    for each 128."""
    kv_heads: Count | None = None
    """Key and value heads. Fewer than model.heads gives grouped-query attention. Default: 4 from
    a hidden size of 512 and 8 from 1,024, if the family has it and model.heads is not set; else as many."""
    ffn: Count | None = None
    """The MLP's intermediate size. Default: four times model.hidden, or about 8/3 times if it is gated."""
    experts: Natural | None = None
    """Replace MLPs by mixtures of this many experts. Those of a dense model.pretrained start as
    copies of its MLPs."""
    experts_per_token: Count | None = None
    """How many experts a token goes to. Default: 2."""
    expert_every: Count | None = None
    """Give experts to every k-th block. Default: 1, which is all."""
    expert_capacity: Positive | None = None
    """In training, an expert takes at most this multiple of an even share of each sequence, and
    the rest is dropped. Default: nothing is dropped."""
    balance_weight: NonNegative = 0.01
    """The weight of the load-balancing loss, which spreads each sequence evenly over the experts."""
    z_loss_weight: NonNegative = 0.001
    """The weight of the router z-loss, which keeps its logits small."""
    embedding_size: Count | None = None
    """For ELECTRA: the size of the embeddings, if not model.hidden."""
    vocab_multiple: Count | None = None
    """Pad the vocabulary to a multiple of this many tokens, such as 8 or 64 for a GPU's tensor cores."""
    max_positions: Count | None = None
    """The longest sequence that the model will take. More than that of model.pretrained, or of
    train.branch_from, lengthens its context. Default: that model's; else the longest data.seq_len."""
    rope_theta: Annotated[Positive, Field(gt=1)] | None = None
    """The base of rotary positions. A larger one suits a longer context. Default: the model's, or 10000."""
    rope_factor: Annotated[Positive, Field(ge=1)] | None = None
    """Stretch rotary positions by this factor: with YaRN, or by the method that the model already has.
    Default: as far as model.max_positions lengthens the context, unless model.rope_theta is set."""
    memory: Natural | None = None
    """For the xl family: the tokens before each sequence whose states each layer caches, or 0 for none.
    Default: a pretrained model's own; else model.max_positions, or data.seq_len."""
    dropout: Fraction | None = None
    """Dropout on the embeddings and on each residual branch. Default: a pretrained model's own;
    else 0, or 0.1 for a run that repeats its data more than four times."""
    attention_dropout: Fraction | None = None
    """Dropout on attention weights. Default: model.dropout where the family has it, else 0."""
    tie_embeddings: bool | None = None
    """Tie the output layer to the token embeddings. Default: as the family does."""
    init: Literal["scaled", "classic", "neighbours"] | None = None
    """A new model's initialization. scaled: unit-variance embeddings, and zeros for the head and the end
    of each branch. classic: a standard deviation of 0.02, as GPT-2. neighbours: classic, with attention
    started on adjacent tokens. Default: by the family."""
    freeze: Natural | Literal["embeddings", "all"] | None = None
    """What to freeze of model.pretrained: embeddings; those and this many blocks; or all but the head."""
    quantize: Literal["nf4"] | None = None
    """Keep the frozen linear layers of model.pretrained, and of a teacher, in 4 bits. With model.lora.rank
    that is QLoRA. It needs the `quantize` extra."""
    train_tokens: Texts | None = None
    """Tokens whose rows of the embedding and the output layer train even under model.lora or model.freeze.
    Default: those that model.pretrained never learned, such as a base model's chat turn markers."""
    lora: LoraConfig = LoraConfig()
    audio: AudioConfig = AudioConfig()

    @field_validator("family")
    @classmethod
    def _refuse_old_name(cls, family: str) -> str:
        if family == "adapter":
            raise ValueError(f"was renamed. Use model.family={BACKEND_FAMILY}")
        return family

    @model_validator(mode="after")
    def _put_revision_in_name(self) -> "ModelConfig":
        """Make the revision a part of the model's name, which is all that the code that opens it gets."""
        if self.revision and self.pretrained and not Path(self.pretrained).is_absolute():
            name, revision = split_revision(self.pretrained)
            self.pretrained = join_revision(name, revision or self.revision)
        return self


class ObjectiveConfig(Section):
    """The `objective` keys. An objective's own options are the fields of its subclass of this."""

    name: ClassName = "causal"
    """What the model learns: causal, masked, electra, glm, tera, mockingjay, classify, choice, tag, cloze,
    instruct, dpo, reward, grpo, seq2seq, qa, embedder, transcribe, distill, supernet, debias, `own` (that of
    model.pretrained), or your own as `file.py:Class` or `module:Class`."""

    def unused(self) -> dict[str, str]:
        """Name the options that the others leave without effect, each with what it is for.

        A new run refuses one that the user has set, as in "objective.gamma=3 would have no effect: it is
        for the focal loss".
        """
        return {}


class AnyObjectiveConfig(ObjectiveConfig):
    """The `objective` keys before the objective is known, when any option is accepted."""

    model_config = ConfigDict(extra="allow")


class CallbackConfig(Section):
    """One entry of `callbacks`: the name of a class, and as further keys its options."""

    model_config = ConfigDict(extra="allow")
    name: ClassName


def _as_callbacks(value: Any) -> Any:
    entries = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return [{"name": entry} if isinstance(entry, str) else entry for entry in entries]


class RollbackConfig(Section):
    """The `train.rollback` keys: how to recover from a loss spike."""

    ratio: Annotated[float, Field(gt=1)] | None = None
    """Roll back, and skip the batches that caused it, when the loss is this many times its recent mean, such
    as 1.5, or is not finite. Default: never."""
    patience: Count = 3
    """The steps in a row for which the loss must be past train.rollback.ratio."""
    steps: Natural = 20
    """A rollback also skips the batches of this many steps before the spike."""
    most: Count = 10
    """Stop as diverged rather than roll back more often than this."""


class RampStage(Section):
    """One entry of `train.ramp.stages`: a batch size, which holds until the run has read so many tokens."""

    batch_size: Count
    until_tokens: Count


class RampConfig(Section):
    """The `train.ramp` keys: smaller batches at the start of a run, which grow to `train.batch_size`."""

    start: Count | None = None
    """Begin with batches of this size, which grow linearly to train.batch_size over train.ramp.tokens."""
    tokens: Count | None = None
    """The tokens after which a linear ramp reaches train.batch_size."""
    increment: Count | None = None
    """The sequences by which a linear ramp grows at a time. Default: train.ramp.start."""
    stages: Annotated[list[RampStage], Field(min_length=1)] | None = None
    """A stepwise ramp: a list of {batch_size, until_tokens}. After the last comes train.batch_size."""

    @property
    def is_on(self) -> bool:
        """Whether there is a ramp."""
        return bool(self.start or self.stages)


class TrainConfig(Section):
    """The `train` keys: the length of the run, its batches, and how it uses the device."""

    steps: Count | None = None
    """The length of the run in optimizer steps. Give one of steps, epochs and tokens. Default: by
    the size of the data and the model."""
    epochs: Positive | None = None
    """The length of the run in epochs."""
    tokens: Count | None = None
    """The length of the run in tokens."""
    cooldown: Count | None = None
    """The length of a branch, as a cool-down: for this many steps from train.branch_from, the learning rate
    falls from the rate reached there to the final one."""
    patience: Natural | None = None
    """Stop early after this many validations in a row without a better model, or 0 for never. Default:
    for classify, a third of its epochs and at least 3; else the recipe's, or 0."""
    batch_size: Count | None = None
    """The global batch size: sequences in an optimizer step, over all ranks. Default: by the run's tokens."""
    micro_batch_size: Annotated[Count | Literal["auto"] | None, Free] = None
    """Sequences that one rank runs at a time, or auto to measure what fits; gradient accumulation makes up
    the batch. It is halved if memory runs out. Default: by the device and data.seq_len."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The compute precision: fp32, bf16 or fp16; weights stay in fp32. auto: bf16 on CUDA (fp16 on cards
    without it), and from a hidden size of 256 on a CPU with bf16 instructions; else fp32."""
    loss_scale: Positive | Literal["dynamic"] = "dynamic"
    """For fp16, what the loss is multiplied by: dynamic, or a fixed number."""
    max_skipped_steps: Annotated[Count, Free] = 20
    """Stop as diverged after this many non-finite steps in a row."""
    device: Annotated[Literal["auto", "cpu", "cuda", "mps"], Free] = "auto"
    """Where to train: cpu, cuda or mps. auto takes the best that is there."""
    threads: Annotated[Count | None, Free] = None
    """CPU threads for each rank. Default: PyTorch's number, shared between the ranks."""
    compile: Annotated[bool, Free] = False
    """Compile each block with torch.compile, for batches whose rows all have data.seq_len tokens, and
    on a GPU in 16 bits for most others. On a CPU this needs a C++ compiler."""
    activation_checkpointing: Annotated[bool, Free] = False
    """Recompute each block in the backward pass, to save memory."""
    deterministic: Annotated[bool, Free] = False
    """Use only reproducible GPU kernels, at some cost in speed. CPU runs always are reproducible."""
    stop_at: Annotated[Count | OpenFraction | None, Free] = None
    """Save and pause after this step; or if it is below 1, after that fraction of the run or of its last
    phase, and give the validation scores there. The schedule stays as it is."""
    max_minutes: Annotated[Positive | None, Free] = None
    """Save and pause this long after the command started."""
    branch_from: LocalPath | None = None
    """Start from this checkpoint, with its optimizer, data position and settings. A run folder
    means its last checkpoint before the decay."""
    ramp: RampConfig = RampConfig()
    rollback: RollbackConfig = RollbackConfig()


class OptimConfig(Section):
    """The `optim` keys: the optimizer and its learning rate schedule."""

    name: Literal["adamw", "muon", "lamb"] = "muon"
    """adamw, lamb, or muon: Muon for the blocks' matrices and AdamW for the rest."""
    lr: NonNegative | None = None
    """The peak learning rate. Default: by the optimizer and the sizes of the model, the run and its batch."""
    adamw_lr_ratio: NonNegative | None = None
    """Under Muon, AdamW's learning rate as a multiple of optim.lr. Default: by model.init and model size."""
    embedding_lr_ratio: NonNegative | None = None
    """The learning rate of untied embeddings as a multiple of AdamW's. Default: by model.init."""
    head_lr_ratio: NonNegative | None = None
    """The learning rate of a task's output layer as a multiple of AdamW's. Default: 1, but more for a new
    head with several labels a row or many classes."""
    warmup: NonNegative = 0.02
    """Warm-up, in steps, or as a fraction of the run if below 1."""
    schedule: Literal["wsd", "linear", "cosine", "polynomial", "constant", "switch_linear"] = "wsd"
    """After warm-up: wsd (stable, then a linear decay), linear, cosine, polynomial or constant.
    switch_linear, for train.branch_from: from the learning rate reached there, linearly to a tenth of it."""
    decay: NonNegative | None = None
    """The decay of wsd, in steps, or as a fraction of the run if below 1. Default: by the run's size."""
    final_lr_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Where the decay ends, as a multiple of the peak learning rate."""
    restart: bool | None = None
    """In a phase or a branch: warm up again, on a schedule of its own. Default: only in a phase that changes
    more than train.batch_size and data.weights."""
    power: Positive = 2.0
    """The exponent of the polynomial schedule."""
    weight_decay: NonNegative | None = None
    """Decoupled weight decay. Norms and biases never decay. Default: 0; but up to 0.1 in pre-training on
    text, for a model with a size, or under Muon if the text is repeated more than four times."""
    output_z_loss_weight: NonNegative | None = None
    """For a causal model: the weight of the z-loss on its logits, which keeps them from drifting in a long
    run. Default: 1e-5 for a new model from a hidden size of 1,024, else none."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    """AdamW's betas: the decay of its averages of gradients and of their squares."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    bias_correction: bool = True
    """Correct AdamW's and LAMB's averages for starting at zero. BERT's original Adam does not."""
    adapt_vectors: bool = True
    """Apply LAMB's trust ratio to norms and biases too."""
    momentum: Fraction = 0.9
    """Muon's momentum."""
    orthogonalisation: Literal["classic", "quick"] = "classic"
    """Muon's Newton-Schulz iteration. classic: the published five steps. quick: three nearly as good."""
    clip: NonNegative = 1.0
    """The largest global gradient norm, or 0 for no clipping."""
    clip_each: NonNegative = 0.0
    """After optim.clip, also clip each tensor's gradient to this norm, or 0 for no such clipping."""


class LogConfig(Section):
    """The `log` keys: how often metrics are written, and where."""

    every: Annotated[Interval, Free] = 10
    """Steps between lines of metrics, `epoch`, or 0 for only at the end."""
    trackers: Annotated[list[Literal["wandb", "mlflow"]], BeforeValidator(_as_list), Free] = Field(default=[])
    """Also send the metrics to wandb, mlflow or both. Their own environment variables say where."""
    project: Annotated[str | None, Free] = None
    """The trackers' project or experiment. Default: as their environment variables say, else `etude`."""


class SamplesConfig(Section):
    """The `eval.samples` keys: text to generate at each validation."""

    prompts: LocalPath | None = None
    """For a causal model: continue each prompt in this file at every validation."""
    count: Count = 1
    """Samples for each prompt."""
    max_new_tokens: Count = 20
    """The longest continuation."""
    temperature: NonNegative = 1.0
    """Higher is more varied, and 0 is greedy."""
    top_k: Natural = 0
    """Draw from this many of the likeliest tokens, or 0 for all."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 0.9
    """Draw from the fewest tokens whose probabilities reach this."""
    repetition_penalty: Positive = 1.0
    """Above 1, tokens that have occurred become less likely."""
    stop: Texts = Field(default=[])
    """Strings at which a sample ends."""


class EvalConfig(Section):
    """The `eval` keys: validation during training."""

    every: Annotated[Interval | None, Free] = None
    """Steps between validations, `epoch`, or 0 for only at the end. Default: a fifth of the run,
    at most 1,000."""
    max_batches: Count | None = None
    """Validate on at most this many batches of each source. The test data is always scored whole."""
    best_by: str | None = None
    """The validation metric that chooses the best model, such as accuracy or sample_perplexity.
    Default: the objective's own, which for a language model is the loss."""
    direction: Literal["higher", "lower"] | None = None
    """Which way eval.best_by gets better, if it is a metric of your own: higher or lower."""
    metrics: Annotated[list[ClassName], BeforeValidator(_as_list)] = Field(default=[])
    """Your own metrics for validation and the test: `file.py:function`, or a list of those. A function takes
    the predicted rows, or a parameter called `model`, and returns a number or a mapping of numbers."""
    test: Annotated[bool, Free] = True
    """Score data.test. If false it is held out and left unseen, until a later command sets this."""
    tasks: Annotated[EvalTasks, Free] = Field(default=[])
    """Tasks of `etude eval` to run at the start and at each validation: a list of {task, data}, each with any
    of that command's options and a `name` for its metrics; or of texts such as 'lambada test.jsonl'."""
    samples: SamplesConfig = SamplesConfig()


class CheckpointConfig(Section):
    """The `checkpoint` keys: when to save, and what to keep."""

    every: Annotated[Interval, Free] = 1000
    """Steps between checkpoints, `epoch`, or 0 for only at the end."""
    minutes: Annotated[NonNegative, Free] = 10.0
    """Also save when this long has passed since the last checkpoint, or 0 for never."""
    keep: Annotated[Natural, Free] = 2
    """How many of the latest checkpoints to keep, or 0 for all. The best one, the last before the
    decay and the milestones are kept as well."""
    keep_every: Annotated[Natural | None, Free] = None
    """Steps between milestones: checkpoints that are kept for good, also by later commands and in the
    mirror. Default: none."""
    mirror: Annotated[str | None, Free] = None
    """Also keep the run at this URL, such as s3://bucket/runs/first. A machine without the run
    resumes from there."""


class ParallelConfig(Section):
    """The `parallel` keys: how the run is laid out over ranks."""

    processes: Annotated[Count | None, Free] = None
    """Ranks to start on this machine. Default: as many as torchrun started; else as many as
    parallel.tensor, parallel.context and parallel.expert need, and with parallel.shard one for each GPU."""
    shard: Annotated[bool, Free] = False
    """Use FSDP in place of DDP: shard weights, gradients and optimizer state over the data-parallel ranks."""
    replicas: Annotated[Count | Literal["machines"], Free] = 1
    """With parallel.shard, hybrid sharding: keep this many copies of the model, each sharded over
    neighbouring ranks. `machines` shards within each machine, and replicates across them."""
    offload: Annotated[bool, Free] = False
    """With parallel.shard: keep the shards in host memory, and update them there."""
    tensor: Annotated[Count, Free] = 1
    """Tensor parallelism: divide each layer's heads, MLP and vocabulary between this many ranks."""
    context: Annotated[Count, Free] = 1
    """Context parallelism: divide the tokens of each sequence between this many ranks."""
    expert: Annotated[Count, Free] = 1
    """Expert parallelism: divide each layer's experts between this many data-parallel ranks."""
    exchange: Annotated[Literal["fp32", "bf16", "fp16"], Free] = "fp32"
    """The precision in which gradients are reduced: fp32, or bf16 or fp16 for half the traffic."""
    timeout_minutes: Annotated[Positive, Free] = 10.0
    """Stop if a rank is silent, or stuck in one micro-batch, for this long. Preparing data,
    loading and saving may take any time."""

    @property
    def splits_weights(self) -> bool:
        """Whether a rank holds only a part of the weights, as under FSDP or tensor or expert parallelism."""
        return self.shard or self.tensor > 1 or self.expert > 1


class Config(Section):
    """All the settings of a run, by section."""

    out: Annotated[LocalPath | None, Free] = None
    """The run folder. Default: runs/RECIPE-DATA-HASH."""
    seed: Natural = 0
    """Seeds the weights, the order of the data and dropout."""
    phases: list[dict[str, Any]] | None = None
    """Train in phases, each a mapping of the keys that differ in it, with its length or its `share`
    of the run's. Weights, optimizer and the place in the data carry over, and so does the schedule if only
    train.batch_size and data.weights change."""
    callbacks: Annotated[list[CallbackConfig], BeforeValidator(_as_callbacks), Free] = Field(default=[])
    """Your own code to call after each step and validation: `file.py:Class`, or a mapping of that `name`
    and its options; or a list of those."""
    data: DataConfig = DataConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    model: ModelConfig = ModelConfig()
    objective: AnyObjectiveConfig = AnyObjectiveConfig()
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = OptimConfig()
    log: LogConfig = LogConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    parallel: ParallelConfig = ParallelConfig()


class ResolvedDataConfig(DataConfig):
    """The `data` keys, once the sequence length is known."""

    seq_len: Annotated[Count, Field(ge=2)]


class ResolvedTrainConfig(TrainConfig):
    """The `train` keys, once the batch size and the length of the run are known."""

    batch_size: Count


class ResolvedOptimConfig(OptimConfig):
    """The `optim` keys, once the learning rates and the length of their decay are known."""

    lr: NonNegative
    adamw_lr_ratio: NonNegative
    embedding_lr_ratio: NonNegative
    decay: NonNegative


class ResolvedConfig(Config):
    """A config whose derived defaults are filled in: what a run is built from, and what it stores."""

    data: ResolvedDataConfig
    train: ResolvedTrainConfig
    optim: ResolvedOptimConfig
