"""Encoding a row's prompt and answers as a run reads them: through the chat template, or joined as text."""

from functools import cached_property

from etude.data.chat.encode import ChatEncoder, EncodedChat, TokenSequence
from etude.data.chat.messages import Conversation
from etude.data.text.encode import SpecialTokenMatcher, encode_after
from etude.data.text.tokenizer import Tokenizer


class AnswerEncoder:
    """Turns conversations into tokens, with the tokenizer's template if the run `chats`.

    A model that `infills` writes its answer into a blank, so its prompt has no token to end it.
    """

    def __init__(self, tokenizer: Tokenizer, chats: bool, infills: bool = False) -> None:
        self._tokenizer, self._chats, self._infills = tokenizer, chats, infills
        self._matcher = SpecialTokenMatcher(tokenizer)

    def prompt(self, conversation: Conversation) -> list[int]:
        """Return the tokens that the model reads before it answers a conversation."""
        if self._chats:
            return self._chat.prompt(conversation)
        ids = self._matcher.encode_prompt(conversation.text)
        return ids[: -1 if self._infills else None] or [self._tokenizer.start_id]

    def encode(self, conversation: Conversation, limit: int) -> EncodedChat:
        """Return sequences with every answer whose prompt is shorter than `limit`, each with its end."""
        if self._chats:
            return self._chat.encode(conversation, limit)
        tokenizer, matcher, before = self._tokenizer, self._matcher, conversation.until(-1)
        head, prompt, completion = self.prompt(before), before.text, conversation.messages[-1]["content"]
        if len(head) >= limit:
            return EncodedChat([], 0)
        if matcher.ends(completion):
            tail = encode_after(tokenizer.backend, prompt, completion.rstrip())
        else:  # unless a template wrote the row, a special token in it is only quoted
            backend = tokenizer.backend if matcher.begins(prompt) else tokenizer.literal
            tail = encode_after(backend, prompt, completion)
        if not (tail and tail[-1] in (tokenizer.end_id, *tokenizer.stop_ids)):
            tail.append(tokenizer.end_id)
        return EncodedChat([TokenSequence(head + tail, [False] * len(head) + [True] * len(tail))], 1)

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end an answer."""
        return self._chat.stop_ids if self._chats else self._tokenizer.stop_ids

    @cached_property
    def _chat(self) -> ChatEncoder:
        return ChatEncoder(self._tokenizer)
