"""Whether two runs' scores measure the same thing."""

from typing import NamedTuple

from etude.digests import file_digest, value_digest
from etude.reporting.page.stored_run import StoredRun

# Their figures are of rows or words, whatever the tokens are.
_TASKS = ("classify", "classify_audio", "distill_classify", "choice", "tag", "cloze")
_READING = ("data.text_column", "data.label_column", "data.audio_column", "data.documents", "data.encoding")
_SPLITTING = ("data.split_seed", "data.group_column")
_OF_ANY_TOKENS = ("bits_per_byte",)


class Basis(NamedTuple):
    """What a run's scores rest on. None stands for something that has no bearing on them."""

    valid: str
    test: str | None
    tokenizer: str | None
    masking: str | None
    objective: str

    @classmethod
    def of(cls, run: StoredRun) -> "Basis":
        settings, tokenizer = run.settings, run.path / "tokenizer" / "tokenizer.json"
        by_token = settings["objective.name"] not in _TASKS and tokenizer.is_file()
        options = {key: value for key, value in settings.items() if key.startswith("objective.")}
        share, unit = options.get("objective.mask_probability"), options.get("objective.mask_unit", "token")
        return cls(
            _held_out(run, "data.valid"),
            _held_out(run, "data.test") if settings["data.test"] else None,
            file_digest(tokenizer) if by_token else None,
            f"{share} by {unit}" if share else None,
            value_digest(options),
        )

    def under(self, key: str) -> tuple[str | None, ...]:
        """Runs with the same can be ranked by this figure."""
        split, name = key.partition("/")[0], key.rpartition("/")[2]
        return (
            self.test if split == "test" else self.valid,
            None if name in _OF_ANY_TOKENS else self.tokenizer,
            self.masking,
            self.objective if name == "loss" else None,
        )


CAVEATS = {
    "valid": "Their validation data, or its split, differs.",
    "test": "Their test data, or its split, differs.",
    "tokenizer": "Their tokenizers differ, so figures for each token, such as loss and perplexity, "
    "do not compare. Bits per byte does.",
    "masking": "They mask different shares or units of the held-out text, so one task is the harder.",
    "objective": "Their objective or its options differ, so their losses may measure different things.",
}


def _held_out(run: StoredRun, key: str) -> str:
    """By content. A share of the training data depends on how that was split, and on the other share."""
    settings, data = run.settings, run.record.data
    parts = [data.get(key), *(settings[name] for name in _READING)]
    if not isinstance(data.get(key), list):
        sources = data.get("data.train")
        shares = [data.get(name) for name in ("data.valid", "data.test")]
        parts += [sources, run.record.split, *(settings[name] for name in _SPLITTING)]
        parts += [share if isinstance(share, float) else None for share in shares]
    if key == "data.valid" and settings["eval.max_batches"]:
        parts += [settings[name] for name in ("eval.max_batches", "train.batch_size", "data.seq_len")]
    return value_digest(parts)
