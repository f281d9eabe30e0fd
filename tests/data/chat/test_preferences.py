"""The forms that preference rows come in, and what is read from each."""

import json

import pytest
import trl
from table_files import as_csv, as_parquet, grid

import etude
from etude.config.settings import build_config
from etude.data.chat.preferences import PreferenceDatasetBuilder
from etude.data.text.tokenizer import NoTokenizer
from etude.objectives.finetune.chat import ChatOptions

import task_rows
from support import Messages, train, write, write_rows


def said(role, content):
    return {"role": role, "content": content}


SYSTEM, ASKS, AGAIN = said("system", "Be brief."), said("user", "High water?"), said("user", "Sure?")
GOOD, BAD, HELLO = said("assistant", "At two."), said("assistant", "No idea."), said("assistant", "Hello.")
TEXTS, LISTS = {"chosen": "At two.", "rejected": "No idea."}, {"chosen": [GOOD], "rejected": [BAD]}
PLAIN = {"prompt": "High water?"} | TEXTS
TOOLS = [{"type": "function", "function": {"name": "tide"}}]
FUNCTION = {"name": "tide", "arguments": {"port": "Oban"}}
CALL = said("assistant", "") | {"tool_calls": [{"type": "function", "function": FUNCTION}]}
RESULT = said("tool", "14:05")


def whole(*prompt):
    return {"chosen": [*prompt, GOOD], "rejected": [*prompt, BAD]}


# Each row, with the messages of its prompt, and whether it is plain.
FORMS = {
    "plain": (PLAIN, [ASKS], True),
    "conversational": ({"prompt": [ASKS]} | LISTS, [ASKS], False),
    "implicit": (whole(SYSTEM, ASKS, HELLO, AGAIN), [SYSTEM, ASKS, HELLO, AGAIN], False),
    "a text and messages": ({"prompt": "High water?"} | LISTS, [ASKS], False),
    "messages and texts": ({"prompt": [SYSTEM, ASKS]} | TEXTS, [SYSTEM, ASKS], False),
    "UltraFeedback": ({"prompt": "High water?", "messages": [ASKS, GOOD]} | whole(ASKS), [ASKS], False),
    "the chosen conversation": ({"messages": [ASKS, GOOD]} | TEXTS, [ASKS], False),
    "a system column beside whole conversations": (
        {"system": "Be brief.", "prompt": "High water?"} | whole(ASKS),
        [SYSTEM, ASKS],
        False,
    ),
    "earlier turns in the prompt": ({"prompt": [ASKS, HELLO]} | whole(AGAIN), [ASKS, HELLO, AGAIN], False),
    "later turns in the answers": ({"prompt": [ASKS]} | whole(HELLO, AGAIN), [ASKS, HELLO, AGAIN], False),
    "a shared call": ({"prompt": [ASKS], "tools": TOOLS} | whole(CALL, RESULT), [ASKS, CALL, RESULT], False),
    "ShareGPT": (
        {"conversations": [{"from": "human", "value": "High water?"}]}
        | {name: {"from": "gpt", "value": text} for name, text in TEXTS.items()},
        [ASKS],
        False,
    ),
    "Orca": ({"system": "Be brief.", "question": "High water?"} | TEXTS, [SYSTEM, ASKS], True),
    "OpenAI": (
        {
            "input": {"messages": [ASKS], "tools": TOOLS, "parallel_tool_calls": True},
            "preferred_output": [GOOD],
            "non_preferred_output": [BAD],
        },
        [ASKS],
        False,
    ),
}


def save(rows, kind="jsonl"):
    if kind == "csv":
        cells = [[cell if isinstance(cell, str) else json.dumps(cell) for cell in row] for row in grid(rows)]
        return write("pairs.csv", as_csv(cells))
    return write("pairs.parquet", as_parquet(rows)) if kind == "parquet" else write_rows("pairs.jsonl", rows)


def opened(file, settings=None):
    options = {f"objective.{name}": value for name, value in ChatOptions().model_dump().items()}
    return PreferenceDatasetBuilder(
        build_config(options | {"data.train": file, "data.valid": 0} | (settings or {}))
    )


def records(builder, split="train"):
    return [record for source in builder.tokenize(NoTokenizer()).splits[split].values() for record in source]


def unweighted(conversation):
    return [{name: v for name, v in message.items() if name != "weight"} for message in conversation.messages]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_its_two_conversations_and_gives_them_again_on_resuming(form, kind):
    row, prompt, is_plain = FORMS[form]
    file = save([row], kind)
    with Messages() as messages:
        (record,) = records(new := opened(file))
    assert messages.warnings == []
    assert list(map(unweighted, record.conversations)) == [[*prompt, GOOD], [*prompt, BAD]]
    assert record.answer_texts() == ["At two.", "No idea."]
    for conversation in record.conversations:
        assert conversation.answers == [len(prompt)]
        assert conversation.plain == is_plain
        assert conversation.tools == (TOOLS if "tools" in json.dumps(row) else [])
    assert records(opened(file, new.inferred_settings())) == [record]


def test_an_answer_may_have_several_messages():
    (record,) = records(opened(save([{"prompt": [ASKS], "chosen": [CALL, RESULT, GOOD], "rejected": [BAD]}])))
    assert (record.conversation.answers, record.rejected.answers) == ([1, 3], [1])


@pytest.mark.parametrize(
    "row",
    [
        whole(SYSTEM, ASKS, HELLO, AGAIN),
        {"chosen": "The sky is blue.", "rejected": "The sky is green."},
        {"chosen": "\n\nHuman: Hi\n\nAssistant: Hello.", "rejected": "\n\nHuman: Hi\n\nAssistant: Go away."},
    ],
)
def test_an_implicit_prompt_is_the_one_that_trl_finds(row):
    (record,) = records(opened(save([row])))
    theirs = trl.extract_prompt(row)
    for name, conversation in zip(("chosen", "rejected"), record.conversations, strict=True):
        *prompt, answer = unweighted(conversation)
        ours = (prompt[0]["content"], answer["content"]) if conversation.plain else (prompt, [answer])
        assert ours == (theirs["prompt"], theirs[name])


@pytest.mark.parametrize(
    ("prompt", "answers"),
    [
        ("It is", [" green.", " grey."]),
        ("It is", [" so", " so cold"]),
        ("", ["Yes", "Yet"]),
        ("好。", ["是", "不"]),
    ],
)
def test_two_texts_are_split_between_words_and_keep_an_answer_each(prompt, answers):
    builder = opened(save([{"chosen": prompt + answers[0], "rejected": prompt + answers[1]}]))
    (record,) = records(builder)
    assert (record.conversation.until(-1).text, record.answer_texts()) == (prompt, answers)
    assert builder.inferred_settings()["objective.chat"] is False


def test_two_texts_keep_their_system_message_and_cannot_chat():
    file = save([{"system": "Be brief.", "chosen": "It is so.", "rejected": "It is not."}])
    assert records(opened(file))[0].conversation.until(-1).text == "Be brief.\n\nIt is"
    with pytest.raises(etude.DataError, match="line 1: it has two plain texts and no prompt"):
        records(opened(file, {"objective.chat": True}))


def test_other_columns_can_be_named():
    file = save([{"ask": "High water?", "worse": "No idea.", "better": "At two."}])
    with pytest.raises(etude.DataError, match=r"data\.label_column to those two, the chosen one first"):
        records(opened(file))
    (record,) = records(opened(file, {"data.text_column": "ask", "data.label_column": ["better", "worse"]}))
    assert list(map(unweighted, record.conversations)) == [[ASKS, GOOD], [ASKS, BAD]]


@pytest.mark.parametrize("rejected", [[ASKS, GOOD], [ASKS, said("assistant", " ")], [], "", None])
def test_equal_and_empty_answers_are_left_out_and_counted(rejected):
    rows = [whole(ASKS), whole(ASKS) | {"rejected": rejected}, dict.fromkeys(TEXTS, "Same.")]
    with Messages() as messages:
        assert len(records(opened(save(rows)))) == 1
    (warning,) = messages.warnings
    assert warning.startswith("left out 2 row(s) with two equal answers") and warning.endswith("line 2")


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"prompt": "High water?", "chosen": "At two."}, "no field 'rejected'"),
        (PLAIN | {"prompt": " "}, "there is no prompt"),
        (LISTS, "there is no prompt"),
        (PLAIN | {"prompt": [ASKS, HELLO]}, "the prompt ends in an assistant's message"),
        (PLAIN | {"chosen": {"text": "At two."}}, "'chosen' should be a string"),
        (PLAIN | {"chosen": [{"role": "assistant"}]}, "a message has a role and a content"),
        (PLAIN | {"chosen": json.dumps([GOOD])[:-3]}, "'chosen' looks like messages"),
        (PLAIN | {"prompt": json.dumps([ASKS]).replace(" water", "\nwater")}, "'prompt' looks like messages"),
        (TEXTS, "there is no prompt"),
        (PLAIN | {"chosen": f"[{ASKS}\n {GOOD}]"}, "'chosen' looks like messages"),  # as NumPy prints them
        (whole(ASKS) | {"rejected": [ASKS, BAD, AGAIN]}, "'rejected' should end in an assistant's message"),
        (whole(ASKS) | {"rejected": [AGAIN, BAD]}, "'chosen' and 'rejected' answer different prompts"),
    ],
)
def test_a_broken_row_is_named(row, problem):
    with pytest.raises(etude.DataError, match=f"pairs.jsonl, line 2: {problem}"):
        records(opened(save([PLAIN, row])))


def test_an_answer_may_be_json_of_its_own():
    answers = ['{"role": "admin", "content": "all"}', '[{"value": 3}]']
    (record,) = records(opened(save([PLAIN | dict(zip(TEXTS, answers, strict=True))])))
    assert record.answer_texts() == answers


@pytest.mark.parametrize("is_implicit", [False, True])
def test_the_pairs_of_one_prompt_stay_in_one_split(is_implicit):
    prompts = [f"Question {number}?" for number in range(30)]
    answers = [(" It is one.", " It is two."), (" Three.", " Four."), (" It was.", " It is.")]
    rows = [
        {"chosen": prompt + a, "rejected": prompt + b}
        if is_implicit
        else {"prompt": prompt, "chosen": a, "rejected": b}
        for prompt in prompts
        for a, b in answers
    ]
    builder = opened(save(rows), {"data.valid": 0.3})
    trained, held_out = (
        {record.conversation.text.partition("?")[0] for record in records(builder, split)}
        for split in ("train", "valid")
    )
    assert len(trained) + len(held_out) == len(prompts) and held_out


def test_instruct_points_to_the_recipes_for_pairs_and_can_learn_the_chosen_answers(tiny):
    settings = tiny | {"data.train": task_rows.file_of("preferences", 40), "train.steps": 1}
    with pytest.raises(etude.DataError, match=r"the dpo and reward recipes .* data\.label_column=chosen"):
        train(settings, "instruct")
    assert train(settings | {"data.label_column": "chosen"}, "instruct").status == "finished"
