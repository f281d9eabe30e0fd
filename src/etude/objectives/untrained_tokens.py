"""The tokens that a run needs and its starting model never learned.

With the embeddings frozen, a model cannot learn to write such a token. If it ends a turn, no answer stops.
"""

import torch
from torch import Tensor

from etude.config.keys import Settings
from etude.config.schema import Config
from etude.data.chat import TUNED_ON_CHAT
from etude.data.chat_template import ChatTemplate
from etude.data.tokenizer import Tokenizer
from etude.errors import ModelError
from etude.hub.pretrained import Pretrained
from etude.hub.saved import SavedModel

_NEGLIGIBLE = 0.05  # of a row's usual length
_ROWS_AT_ONCE = 4096


def token_defaults(config: Config, tokenizer: Tokenizer, saved: SavedModel) -> Settings:
    """`model.train_tokens` for a new run. It is stored, since a run that continues does not open its base."""
    model = config.model
    if (model.lora.rank is None and model.freeze is None) or model.train_tokens is not None:
        return {}
    rows = Pretrained(saved.config(), model).saved_architecture.vocab_size
    if config.tokenizer.add_tokens or tokenizer.vocab_size > rows:
        return {}  # the tables grow, and train whole
    try:
        own = saved.tokenizer()
    except ModelError:  # a folder of weights alone
        own = tokenizer
    # Another tokenizer may have more tokens, which fit in rows that only padded the tables.
    tokens = [tokenizer.backend.id_to_token(id_) for id_ in range(own.vocab_size, tokenizer.vocab_size)]
    if TUNED_ON_CHAT in tokenizer.settings and not _can_end(tokenizer.end_id, own, saved, rows):
        tokens.append(tokenizer.backend.id_to_token(tokenizer.end_id))
        if tokenizer.settings[TUNED_ON_CHAT]:
            tokens += ChatTemplate(tokenizer).control_tokens
    return {"model.train_tokens": list(dict.fromkeys(filter(None, tokens)))} if tokens else {}


def _can_end(end_id: int, own: Tokenizer, saved: SavedModel, rows: int) -> bool:
    """Whether the saved model stops at this token by its settings, and by its weights has learned it."""
    if end_id not in own.stop_ids:
        return False
    tables = (
        tensor for tensor in saved.tensors().values() if len(tensor.shape) == 2 and tensor.shape[0] == rows
    )
    return not any(_is_untrained(table.read(), end_id) for table in tables)


def _is_untrained(table: Tensor, id_: int) -> bool:
    """Rows that no text reached decay to zero, or all get the same gradient and so end up alike."""
    row, lengths, distances = table[id_].float(), [], []
    for part in table.split(_ROWS_AT_ONCE):
        lengths.append(part.float().norm(dim=1))
        distances.append((part.float() - row).norm(dim=1))
    nearest_other = torch.cat(distances).kthvalue(2).values
    return bool(torch.minimum(row.norm(), nearest_other) <= _NEGLIGIBLE * torch.cat(lengths).median())
