"""Encoding a whole conversation, its last answer included, for a model that gives it a score.

The tokens are those that `transformers` and TRL give a sequence classifier, so that a reward model scores the
same in all three. Unlike SFT's, they need not continue the prompt of generation.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from etude.data.chat.encode import ChatEncoder
from etude.data.chat.messages import Conversation
from etude.data.chat.template import TUNED_ON_CHAT, are_templated, is_chat_model
from etude.data.text.encode import EncodedText, encode_texts
from etude.data.text.tokenizer import Tokenizer
from etude.errors import DataError


@dataclass(frozen=True)
class WholeEncoder:
    """Turns a conversation that ends in an answer into one row of at most `limit` tokens.

    If the model `chats`, its template writes the row. Otherwise a `causal` model reads the prompt, the answer
    and the end token, and an encoder reads the prompt and the answer as a pair of texts.
    """

    tokenizer: Tokenizer
    causal: bool
    chats: bool
    limit: int
    pad_id: int | None

    def encode(self, conversation: Conversation) -> EncodedText:
        """Return the row. One that is too long loses its start, or as a pair the end of its longer text."""
        if self.chats:
            return self._fit(self._chat.whole(conversation))
        if conversation.tools or any("tool_calls" in message for message in conversation.messages):
            raise DataError("it has tools, which only a model with a chat template can read")
        prompt, answer = conversation.until(-1).text, conversation.messages[-1]["content"]
        if not self.causal:
            return encode_texts(self.tokenizer, [(prompt, answer)], self.limit)[0]
        end = self.tokenizer.backend.id_to_token(self.tokenizer.end_id)
        return self._fit(self.tokenizer.encode(prompt + answer.removesuffix(end) + end))

    def _fit(self, ids: list[int]) -> EncodedText:
        # `transformers` reads a decoder's score at its last token that is not padding, and many pad with the
        # token that ends a turn.
        while self.causal and len(ids) > 1 and ids[-1] == self.pad_id:
            ids.pop()
        if len(ids) <= self.limit:
            return EncodedText.of(ids)
        # The first token stays: it is an encoder's output, and where a decoder's attention comes to rest.
        return EncodedText.of(ids[:1] + ids[len(ids) - self.limit + 1 :])._replace(truncated=True)

    @cached_property
    def _chat(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer)


def needs_template(tokenizer: Tokenizer, conversations: Sequence[Conversation]) -> bool:
    """Return whether a trained model reads these conversations through its chat template.

    Etude records how it trained a model. For any other, the rule is that of a new run.
    """
    if not tokenizer.settings.get("chat_template"):
        return False
    if TUNED_ON_CHAT in tokenizer.settings:
        return bool(tokenizer.settings[TUNED_ON_CHAT])
    if not all(each.plain for each in conversations):
        return True
    written = are_templated(tokenizer, (each.until(-1).text for each in conversations))
    return is_chat_model(tokenizer) and 2 * sum(written) <= len(written)
