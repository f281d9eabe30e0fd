"""The chat rule under every template that `trl` ships. `transformers` alone says what is right.

Run with `-s` to see how many hold and how many refuse.
"""

import json
from collections import Counter
from datetime import datetime
from itertools import groupby, product
from pathlib import Path

import pytest
from transformers.utils import chat_template_utils

from etude.data.chat.encode import ChatEncoder
from etude.data.chat.given_prompts import row_to_prompt
from etude.data.chat.template import ChatTemplate, prepare_for_chat
from etude.data.io.rows import Row
from etude.data.text.tokenizer import Tokenizer
from etude.errors import DataError

from chat_models import PUBLISHED, tokenizer_for

PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A port"}}}
TOOL = {
    "type": "function",
    "function": {"name": "tide", "description": "Tells the tides", "parameters": PORT},
}
CALL = {"id": "call12345", "type": "function", "function": {"name": "tide", "arguments": {"port": "Oban"}}}


def say(role, content, *words, **fields):
    """A message, and the words by which to find it."""
    return {"role": role, "content": content, **fields}, words or (content,)


QUESTION, ANSWER = say("user", "High water?"), say("assistant", "At two.")
KINDS = {
    "one turn": [QUESTION, ANSWER],
    "several turns": [
        *(
            say("system", "Be brief."),
            QUESTION,
            ANSWER,
            say("user", "And low?"),
            say("assistant", "At eight."),
        ),
        *(say("user", "Thanks!"), say("assistant", "<b>Any time.</b>")),
    ],
    "tools": [
        QUESTION,
        say("assistant", "", "tide", "port", "Oban", tool_calls=[CALL]),
        say("tool", "14:05", name="tide", tool_call_id="call12345"),
        ANSWER,
    ],
    "reasoning": [
        QUESTION,
        say("assistant", "<think>Look it up.</think>At two.", "Look it up.", "At two."),
        say("user", "And low?"),
        say(
            "assistant",
            "At eight.",
            "Add six.",
            "At eight.",
            reasoning_content="Add six.",
            thinking="Add six.",
        ),
    ],
}


class NewYear(datetime):
    @classmethod
    def now(cls):
        return cls(2025, 1, 1)


def spellings(messages):
    """Each way in which a caller of `transformers` could write these messages."""
    for parts, text_arguments in product((False, True), repeat=2):
        written = json.loads(json.dumps(messages))
        for message in written:
            if parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            for call in message.get("tool_calls", ()) if text_arguments else ():
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        yield written


def expressed(theirs, kind, tools):
    """A spelling of the conversation of which the template prints all but the reasoning, if there is one."""
    messages, words = zip(*KINDS[kind], strict=True)
    expected = {word for own in words for word in own} - {"Look it up.", "Add six."}
    expected |= {"Tells the tides"} if tools else set()
    for written in spellings(messages):
        try:
            text = theirs.apply_chat_template(written, tools, tokenize=False)
            text += theirs.apply_chat_template(
                written[:-1], tools, tokenize=False, add_generation_prompt=True
            )
        except Exception:
            continue
        if all(word in text for word in expected):
            return written
    return None


def learned(sequences):
    """Each run of scored tokens, by the tokens before it."""
    runs = {}
    for ids, scored in sequences:
        start = 0
        for is_scored, run in groupby(scored):
            stop = start + len(list(run))
            if is_scored:
                runs[tuple(ids[:start])] = ids[start:stop]
            start = stop
    return runs


def check_rule(theirs, stop_ids, sequences, kind, messages, tools):
    runs = learned(sequences)
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    assert len(runs) == len(answers)
    for index in answers:
        prompt = theirs.apply_chat_template(messages[:index], tools, add_generation_prompt=True).input_ids
        *body, end = runs[tuple(prompt)]
        assert end in stop_ids and not set(body) & set(stop_ids)
        opening, text = theirs.decode(prompt), theirs.decode(body)
        places = [text.index(word) for word in KINDS[kind][index][1]]
        assert places == sorted(places)
        turn = opening.rpartition("High water?" if index == 1 else "?")[2] + text
        assert "\\" not in text and "High water?" not in text
        if index == 1:  # reasoning that the prompt or the answer opens is closed, once
            assert turn.count("<think>") <= turn.count("</think>") <= 1
        finished = theirs.apply_chat_template(messages[: index + 1], tools, tokenize=False)
        if kind != "reasoning" and finished.startswith(opening):
            assert finished.removeprefix(opening).startswith(text)


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)], ids=["some", "all"])
def test_each_answer_follows_its_inference_prompt_or_the_template_cannot_express_the_row(stride, monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", NewYear)
    paths, outcomes = sorted(PUBLISHED.glob("*.jinja"))[::stride], Counter()
    for path in paths:
        theirs = tokenizer_for(path.read_text(encoding="utf-8"))
        settings = {"chat_template": theirs.chat_template, "bos_token": "<s>", "eos_token": "</s>"}
        ours = prepare_for_chat(Tokenizer(theirs.backend_tokenizer.to_str(), settings))
        theirs.eos_token, chat = ours.special_token("eos"), ChatEncoder(ours)  # as the export has it
        for kind, turns in KINDS.items():
            tools = [TOOL] if kind == "tools" else None
            if kind == "reasoning" and (source := ChatTemplate(ours).source_with_reasoning_enabled()):
                theirs.chat_template, chat = source, ChatEncoder(ours.with_settings(chat_template=source))
                outcomes[kind, "held, of which with reasoning turned on"] += 1
            fields = {"messages": [*(message for message, _ in turns), ANSWER[0]], "tools": tools}
            messages = expressed(theirs, kind, tools)
            try:
                sequences = chat.encode(row_to_prompt(Row(Path("rows"), 1, fields)), limit=10**6).sequences
            except DataError as error:
                assert messages is None, f"{path.name} can express {kind}, but {error}"
                outcomes[kind, "refused"] += 1
                outcomes[kind, f"refused: {str(error).partition('. ')[0]}"] += 1
                continue
            try:
                check_rule(theirs, ours.stop_ids, sequences, kind, messages, tools)
            except Exception as error:
                pytest.fail(f"{path.name}, {kind}: {error!r}")
            outcomes[kind, "held"] += 1
    print(
        len(paths), "templates", *(f"\n{kind}, {what}: {n}" for (kind, what), n in sorted(outcomes.items()))
    )
    assert outcomes["one turn", "held"] == outcomes["reasoning", "held"] == len(paths) > 0
