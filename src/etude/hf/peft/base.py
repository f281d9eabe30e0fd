"""An adapter's base model, with all that the adapter changes in it but for the products on its blocks."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from etude.data.text.tokenizer import PIPELINE_FILE, SETTINGS_FILE, Tokenizer
from etude.errors import ModelError, error_context
from etude.hf.download import (
    WEIGHTS_FILE,
    find_file,
)
from etude.hf.import_model import HubFormatModel, SavedModel, check_config, load_network, untied
from etude.hf.peft.targets import body_prefix, parameters_by_short_name, vocabulary_matrices
from etude.hf.peft.tensors import AdapterTensors, Edit
from etude.hf.task_config import CLOZE_FILE, PROMPTS_FILE
from etude.hf.tensor_files import LazyTensor, write_tensors
from etude.hf.text_section import text_section, with_text_section
from etude.hf.tokenizer import load_tokenizer
from etude.model.networks import Companion, Network


class _Changes(NamedTuple):
    """How an adapter changes its base's weights. Names are short ones."""

    whole: tuple[str, ...]  # the tensors that it replaces
    token_ids: tuple[int, ...]  # those whose rows it replaces, in tensors that otherwise stay
    vocab_size: int
    unties: bool


@dataclass(frozen=True)
class AdaptedBase(HubFormatModel):
    """The base with the adapter's head, tokens and whole tensors. Its `name` is the adapter's."""

    base: SavedModel
    with_head: Mapping[str, Any]  # the base's config, with the adapter's task
    adapter: AdapterTensors
    outline: Network  # built from `with_head`

    def config(self) -> dict[str, Any]:
        config = untied(self.with_head) if self.changes.unties else dict(self.with_head)
        text = dict(text_section(config))
        if self.changes.vocab_size != self.outline.architecture.vocab_size:
            text["vocab_size"] = self.changes.vocab_size
        if self.outline.architecture.task and self.outline.hf_model and text.get("pad_token_id") is None:
            text["pad_token_id"] = self._own_tokenizer().special_id("pad")  # a classifier's end of a row
        config = with_text_section(config, text)
        check_config(config, self.name)
        return config

    def as_folder(self) -> AbstractContextManager[Path]:
        return self._write_weights() if self._replaced else self.base.as_folder()

    def network(self, headless: bool = False) -> Network:
        files = [find_file(self.name, name) for name in (PROMPTS_FILE, CLOZE_FILE)]
        folder = files[-1].parent if files[-1] else None
        return load_network(self.name, self.config(), self._weights, self.as_folder, folder, headless)

    def companion_file(self, name: str) -> Path | None:
        return find_file(self.name, name) or (None if name == CLOZE_FILE else self.base.companion_file(name))

    def read_companion(self, companion: Companion) -> Tensor:
        own = self._weights.get(companion.name) if companion.file == WEIGHTS_FILE else None
        return own.read() if own else super().read_companion(companion)

    def _own_tokenizer(self) -> Tokenizer:
        if find_file(self.name, SETTINGS_FILE) or find_file(self.name, PIPELINE_FILE):
            return load_tokenizer(self.name)
        return self.base.tokenizer()

    @cached_property
    def changes(self) -> _Changes:
        """What the adapter changes, as far as its own tensors show. The base's weights are not needed."""
        peft, vocabulary, short = self.adapter.config, self._vocabulary, self.adapter.shorten
        whole = {short(name): tensor for name, tensor in self.adapter.whole.items()}
        copied = {short(name) for name in self.adapter.whole if peft.copies(name)}.intersection(vocabulary)
        merged = {name for name, edits in self._edits.items() if not all(edit.token_ids for edit in edits)}
        rows = [[id_ for edit in self._edits.get(name, ()) for id_ in edit.token_ids] for name in vocabulary]
        if copied and any(rows):
            raise ModelError(f"{self.name} has trainable_token_indices beside a table in modules_to_save.")
        changed, unties = {*whole, *merged}, False
        if self._ties:
            merged_embeddings = merged.intersection(vocabulary)
            if peft.ensure_weight_tying and len(merged_embeddings) == 1:
                raise ModelError(f"{self.name} has ensure_weight_tying, but LoRA on only one of the pair.")
            has_own_rows = rows[1] not in ([], rows[0])  # otherwise `peft` ties the output layer's rows too
            unties = bool(merged_embeddings or has_own_rows or (copied and not peft.ensure_weight_tying))
            changed.update(vocabulary if has_own_rows else ())
        ids = sorted({id_ for own in rows for id_ in own})
        sizes = [size for name in vocabulary if name in whole for size in whole[name].shape[:1]]
        size = max(sizes or [self.outline.architecture.vocab_size, *(id_ + 1 for id_ in ids)])
        return _Changes(tuple(sorted(changed)), tuple(ids), size, unties)

    @cached_property
    def _vocabulary(self) -> list[str]:
        """The short names of the embedding, and then of any output layer's weight."""
        parameters = parameters_by_short_name(self.outline).items()
        matrices = dict.fromkeys(vocabulary_matrices(self.outline))
        return [name for matrix in matrices for name, parts in parameters if parts[0] is matrix]

    @property
    def _ties(self) -> bool:
        """Whether the base's config ties those two."""
        matrices = vocabulary_matrices(self.outline)
        return len(self._vocabulary) == 2 and matrices[0] is matrices[-1]

    @cached_property
    def _weights(self) -> dict[str, LazyTensor]:
        """Return the base's tensors, with each that the adapter changes under the base's name for it."""
        saved, replaced = self.base.tensors(), self._replaced
        names = {self.adapter.shorten(name): name for name in saved}
        kept = {name: tensor for name, tensor in saved.items() if self.adapter.shorten(name) not in replaced}
        return kept | {
            name if ".decoder." in name else names.get(short, name): tensor
            for short, (name, tensor) in replaced.items()
        }

    @cached_property
    def _replaced(self) -> dict[str, tuple[str, LazyTensor]]:
        """By short name, the full name and the value of each tensor that the adapter changes."""
        changes, known = self.changes, parameters_by_short_name(self.outline)
        names = {self.adapter.shorten(name): name for name in (*self.adapter.edits, *self.adapter.whole)}
        if not names:
            return {}
        saved = {self.adapter.shorten(name): tensor for name, tensor in self.base.tensors().items()}
        # Of a masked head's two biases, `transformers` computes with its decoder's, so that one comes last.
        ordered = sorted(self.adapter.whole.items(), key=lambda each: ".decoder." in each[0])
        whole, edits = {self.adapter.shorten(name): tensor for name, tensor in ordered}, dict(self._edits)
        if strays := [name for short, name in names.items() if short not in known and short not in saved]:
            raise ModelError(f"{self.name} has {strays[0]}, which its base model has no place for.")
        if names.keys() & self._vocabulary and self._is_saved_tied(saved):
            peft, (embedding, output) = self.adapter.config, self._vocabulary
            tables = [name for name in self._vocabulary if name in whole]
            plain = [whole[n] for n in tables if peft.ensure_weight_tying or not peft.copies(names[n])]
            shared = next(filter(None, (*plain, saved.get(embedding), saved.get(output))), None)
            saved |= dict.fromkeys(self._vocabulary, shared) if shared else {}
            if not any(edit.token_ids for edit in edits.get(output, ())):
                rows = [edit for edit in edits.get(embedding, ()) if edit.token_ids]
                edits[output] = [*edits.get(output, ()), *rows]
            names = {embedding: body_prefix(self.outline) + embedding, output: output} | names
        replaced = {}
        for short, name in names.items():
            tensor = whole.get(short) or saved.get(short)
            if tensor is None:
                raise ModelError(f"{self.name} changes {name}, which its base model's weights lack.")
            size = changes.vocab_size if short in self._vocabulary else None
            with error_context(f"{self.name}: {name}"):
                replaced[short] = name, _edited(tensor, edits.get(short, []), size)
        return replaced

    def _is_saved_tied(self, saved: Mapping[str, LazyTensor]) -> bool:
        """Return whether the base's files bear out a tie in its config."""
        tables = [saved[name] for name in self._vocabulary if name in saved]
        return self._ties and (len(tables) < 2 or torch.equal(*(table.read().float() for table in tables)))

    @cached_property
    def _edits(self) -> dict[str, list[Edit]]:
        return {self.adapter.shorten(name): edits for name, edits in self.adapter.edits.items()}

    @contextmanager
    def _write_weights(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="etude-", ignore_cleanup_errors=True) as folder:
            write_tensors(Path(folder, WEIGHTS_FILE), self._weights)
            yield Path(folder)


def _edited(tensor: LazyTensor, edits: Sequence[Edit], rows: int | None) -> LazyTensor:
    """Return the tensor with the edits made, and with this many rows if it has one for each token."""
    if not edits:
        return tensor
    shape = (rows, *tensor.shape[1:]) if rows and tensor.shape else tensor.shape
    for edit in edits:
        start = 1 if edit.token_ids else 0
        if edit.shape[start:] != shape[start:] or max(edit.token_ids, default=0) >= shape[0]:
            raise ModelError(f"Its shape is {list(shape)}, which the adapter's tensors for it do not fit.")
    given = {id_ for edit in edits for id_ in edit.token_ids if id_ >= tensor.shape[0]}
    if len(given) < shape[0] - tensor.shape[0]:
        raise ModelError(f"The vocabulary grew to {shape[0]:,} tokens, but the adapter lacks some new rows.")

    def read() -> Tensor:
        values = F.pad(tensor.read().float(), (0, 0, 0, shape[0] - tensor.shape[0]))
        for edit in edits:
            values = edit.apply(values)
        return values

    return LazyTensor(shape, read)
