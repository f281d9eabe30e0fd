"""Finding the answer again in the tokens that published templates have a model write."""

import pytest

from etude.data.chat.answers import AnswerEncoder
from etude.data.chat.messages import Conversation
from etude.data.chat.replies import ReplyDecoder, normalize_calls
from etude.data.chat.template import prepare_for_chat
from etude.data.text.tokenizer import Tokenizer

from chat_models import published, tokenizer_for

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "llama3_1", "glm4moe", "gemma4", "inkling"])
def test_the_answer_is_found_without_reasoning_or_markers(name):
    source = tokenizer_for(published(name))
    source.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": source.chat_template}
    tokenizer = prepare_for_chat(Tokenizer(source.backend_tokenizer.to_str(), settings))
    encoder = AnswerEncoder(tokenizer, chats=True)
    decoder = ReplyDecoder(tokenizer, encoder)

    def reply(**answer):
        messages = [{"role": "user", "content": "Sum?"}, {"role": "assistant", "content": "", **answer}]
        ((ids, scored),) = encoder.encode(Conversation(messages), 9999).sequences
        return decoder.decode(ids[scored.index(True) :])

    assert reply(content="It is 8.") == ("It is 8.", "")
    reasoned = reply(content="It is 8.", reasoning_content="Seven and one.")
    assert reasoned.answer == "It is 8."
    assert reasoned.reasoning.endswith("Seven and one.")
    call = reply(tool_calls=[CALL]).answer
    assert "add" in call
    assert reply(tool_calls=[CALL], reasoning_content="Add them.").answer == call


def test_equal_calls_become_equal_texts():
    call = normalize_calls('{ [{"name": "f", "arguments": {"id": 1, "b": "{é}"}, "id": "call00001"}] end')
    assert call == '{ [{"arguments": {"b": "{é}", "id": 1}, "name": "f"}] end'
