"""GRPO: its loss beside TRL's, its sampling, and its rewards."""

import json
import re
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import datasets
import pytest
import torch
import toy_rewards
import transformers as hf
import trl
from post_training import (
    BACKEND,
    ON_A_CPU,
    TOOLS,
    chat_tokenizer,
    moved_model,
    objective_of,
    our_gradients,
    take_weights,
    their_gradients,
)
from torch.nn.modules.module import register_module_forward_pre_hook

import etude
from etude.inference.batching import extend_rows
from etude.inference.generate import Sampling, start_sequences
from etude.model.networks import Network
from etude.model.transformer import Transformer
from etude.objectives.align import grpo
from etude.objectives.align.groups import Answer, Prompt, pack_rows
from etude.tasks.numbers import final_number, stated_number
from etude.testing.comparing import assert_same_bytes, series
from etude.utils.rng import Stream

import support
import task_rows
from chat_models import saved_model, sentencepiece_tokenizer
from support import train, worst_relative_error, write, write_rows

PLAIN = [{"prompt": prompt} for prompt in ("cat sees barn:", "dog wakes the river:", "wren:")]
CHATS = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in PLAIN]
# Each group has four answers. The last has no signal, and the first has copies.
TEXTS = [["abc", "abc", "xyz", "a"], ["zz", "am", "mmmmz", ""], ["xx", "yyy", "z", "z"]]
AS_IT_IS = {"objective.reward_cut_answers": True}


@pytest.fixture
def base():
    tokenizer = sentencepiece_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    return saved_model(tokenizer, num_hidden_layers=2)


def settings_for(model, rows=PLAIN, reward="toy_rewards:early_letters", **others):
    start = {"model.pretrained": model, "data.train": write_rows("prompts.jsonl", rows), "data.valid": 0}
    steps = {"train.steps": 2, "train.batch_size": 12, "train.device": "cpu", "log.every": 1}
    own = {"objective.group_size": 4, "objective.max_new_tokens": 6, "objective.reward": reward}
    return start | steps | own | {key.replace("__", "."): value for key, value in others.items()}


def scaled(factor):
    def reward(prompt, answer, row):
        return factor * len(answer)

    return reward


def answer_with(monkeypatch, tokenizer, texts, ended=True):
    """Have the model write these texts, and return their tokens."""
    end = [tokenizer.eos_token_id] if ended else []
    ids = [[[*tokenizer.convert_tokens_to_ids(list(text)), *end] for text in group] for group in texts]
    monkeypatch.setattr(grpo, "generate_on_replicas", lambda *_: ids)
    return ids


def roll_out(objective, dtype=torch.float32):
    (prompts,) = objective.splits().sources
    repeated = [prompt for prompt in prompts for _ in range(objective.options.group_size)]
    with torch.no_grad():
        streams = [Stream(0).fork(index) for index in range(len(repeated))]
        return objective.eval().roll_out(repeated, streams, dtype, True).examples


def loss_of(objective, rows):
    batch = objective.train().collate(rows, ())
    output = objective(batch, {})
    return output.terms["loss"] / batch.counts["loss"], objective.metrics({}, output.tallies)


@pytest.mark.parametrize(
    ("options", "arguments", "rows", "lora", "changes"),
    [
        *(({}, {}, rows, lora, {}) for rows in (PLAIN, CHATS) for lora in (False, True)),
        *(({"beta": 0.3}, {"beta": 0.3}, PLAIN, lora, {}) for lora in (False, True)),
        ({"scale_rewards": False}, {"scale_rewards": "none"}, PLAIN, False, {}),
        ({"temperature": 0.6, "beta": 0.3}, {"temperature": 0.6, "beta": 0.3}, PLAIN, False, {}),
        ({"beta": 0.3}, {"beta": 0.3}, CHATS, True, BACKEND),
    ],
)
def test_the_loss_and_its_gradients_are_trls(options, arguments, rows, lora, changes, monkeypatch):
    """TRL gets the same answers, and works out their rewards, advantages and reference for itself."""
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    tokenizer = sentencepiece_tokenizer() if rows is PLAIN else chat_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    base = saved_model(tokenizer, num_hidden_layers=2)
    model, moved = moved_model(base, lora)
    answers = [ids for group in answer_with(monkeypatch, tokenizer, TEXTS) for ids in group]

    def as_trl_calls(reward):
        def score(completions, **_):
            return [reward("", each if rows is PLAIN else each[0]["content"], {}) for each in completions]

        return score

    def rewards_of_the_first_two_groups(prompt, answer, row):
        return toy_rewards.length(prompt, answer, row) * (answer[:1] not in ("x", "y") and answer != "z")

    monkeypatch.setattr(toy_rewards, "other", rewards_of_the_first_two_groups, raising=False)
    sizes = {"num_generations": 4, "per_device_train_batch_size": 12, "reward_weights": [1, 0.5]}
    config = trl.GRPOConfig("trl", **ON_A_CPU, **sizes, **arguments)
    functions = [as_trl_calls(toy_rewards.early_letters), as_trl_calls(toy_rewards.other)]
    trainer = trl.GRPOTrainer(model, functions, config, datasets.Dataset.from_list(rows), None, tokenizer)
    if lora and "ref" in model.peft_config:  # TRL takes an adapter that has trained for part of the reference
        model.delete_adapter("ref")
    elif trainer.ref_model is not None:
        trainer.ref_model.load_state_dict(hf.AutoModelForCausalLM.from_pretrained(base).state_dict())
    monkeypatch.setattr(trainer, "_generate_single_turn", lambda *_, **__: (answers, None, None))
    trainer.current_gradient_accumulation_steps = 1
    model.train()
    theirs = trainer.compute_loss(
        model, trainer._generate_and_score_completions([dict(row) for row in rows for _ in range(4)])
    )
    theirs.backward()

    rewards = ["toy_rewards:early_letters", {"name": "toy_rewards:other", "weight": 0.5}]
    changes = changes | {f"objective.{name}": value for name, value in options.items()}
    adapter = {"model.lora.rank": 4, "model.lora.alpha": 8} if lora else {}
    objective = objective_of("grpo", settings_for(base, rows, rewards) | changes | adapter)
    take_weights(objective, objective_of("grpo", settings_for(moved, rows, rewards) | changes))
    ours, metrics = loss_of(objective, roll_out(objective))
    ours.backward()
    assert abs(theirs.item()) > 1e-3
    assert ours.item() == pytest.approx(theirs.item(), abs=1e-5)
    logged = {name: values[-1] for name, values in trainer._metrics["train"].items()}
    names = {
        "reward": "reward",
        "no_signal": "frac_reward_zero_std",
        "answer_tokens": "completions/mean_length",
    }
    for name, their_name in (names | ({"kl": "kl"} if "beta" in options else {})).items():
        assert metrics[name] == pytest.approx(logged[their_name], abs=1e-5)
    assert metrics["no_signal"] == pytest.approx(1 / 3)
    assert worst_relative_error(our_gradients(objective), their_gradients(model)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_16_bits_the_same_answers_give_nearly_the_same_gradients(base, dtype):
    objective = objective_of("grpo", settings_for(base) | AS_IT_IS)
    rows = roll_out(objective, dtype)

    def gradient(enabled):
        with torch.autocast("cpu", dtype, enabled=enabled):
            loss = loss_of(objective, rows)[0]
        return torch.cat(
            [each.flatten() for each in torch.autograd.grad(128 * loss, [*objective.parameters()])]
        )

    full, half = gradient(False), gradient(True)
    assert 0 < (half - full).norm() / full.norm() < 0.05


def test_answers_are_drawn_with_the_models_probabilities(base):
    settings = settings_for(base, PLAIN[:1], objective__max_new_tokens=1, objective__temperature=0.5)
    objective = objective_of("grpo", settings | {"objective.group_size": 3000, "train.batch_size": 3000})
    drawn = {answer.ids[0]: answer.copies for answer in roll_out(objective)[0].counted}
    ids = hf.AutoTokenizer.from_pretrained(base)(PLAIN[0]["prompt"], return_tensors="pt").input_ids
    chances = (hf.AutoModelForCausalLM.from_pretrained(base)(ids).logits[0, -1] / 0.5).softmax(dim=0).tolist()
    for token, chance in enumerate(chances):
        assert abs(drawn.get(token, 0) - 3000 * chance) < 4.5 * (3000 * chance) ** 0.5 + 2


def test_a_group_reads_its_prompt_once_and_finished_answers_leave(base):
    objective = objective_of("grpo", settings_for(base, PLAIN[1:2], objective__max_new_tokens=200))
    read = []

    def record(module, inputs):
        if isinstance(module, Transformer):
            read.append(len(inputs[0].tokens))

    with register_module_forward_pre_hook(record):
        answers = roll_out(objective)[0].counted
    lengths = [len(answer.ids) for answer in answers]
    assert len(set(lengths)) > 2
    assert len({answer.ids[0] for answer in answers}) == 4
    assert read[0] == len(answers[0].prompt.ids)
    assert read[1:] == [sum(length > done for length in lengths) for done in range(1, max(lengths))]


def test_samples_that_agree_for_a_while_are_read_once_and_equal_those_of_separate_runs(base):
    model, read = etude.load(base, device="cpu", quiet=True), []
    sampling = Sampling(max_new_tokens=5, temperature=0.12, seed=0, samples=12)
    together, apart = (start_sequences(model.network, model.tokenizer, ["cat sees"], sampling) for _ in "ab")
    with model.network.backbone.register_forward_pre_hook(lambda _, given: read.append(len(given[0].tokens))):
        list(extend_rows(model.network, together, sampling.sampler))
    for row in apart:
        list(extend_rows(model.network, [row], sampling.sampler))
    assert [row.tokens for row in together] == [row.tokens for row in apart]
    assert 2 < len({tuple(row.tokens) for row in together}) < 12
    assert sum(read[1:]) < sum(len(row.tokens) - row.prompt_length - 1 for row in together)


def test_groups_without_signal_and_copies_take_no_pass(base, monkeypatch):
    answer_with(monkeypatch, hf.AutoTokenizer.from_pretrained(base), TEXTS)
    rows = roll_out(objective_of("grpo", settings_for(base)))
    trained = [(answer.text, answer.copies) for row in rows for answer in row.trained]
    assert trained == [("abc", 2), ("xyz", 1), ("a", 1), ("zz", 1), ("am", 1), ("mmmmz", 1), ("", 1)]


@pytest.mark.parametrize("shares", [False, True])
def test_no_packed_row_is_longer_than_the_longest_answer_would_be(shares):
    prompts = [Prompt(None, [0] * size, 20) for size in (10, 12)]
    answers = [Answer(prompt, [1] * size) for prompt in prompts for size in (3, 20, 4, 5, 2, 9)]
    rows = pack_rows(answers, answers, shares, ranks=1)
    assert [answer for row in rows for answer in row.trained] == answers
    assert len(rows) < len(answers)
    for row in rows:
        repeats = sum(len(each.prompt.ids) - 1 for each in row.trained)
        once = sum(len(prompt.ids) - 1 for prompt in {each.prompt for each in row.trained})
        tokens = sum(each.tokens for each in row.trained) - (repeats - once if shares else 0)
        assert tokens <= prompts[1].tokens
    short = [replace(answer, ids=[1]) for answer in answers[:6]]
    assert len(pack_rows(short, short, shares, ranks=3)) >= 3


@pytest.mark.parametrize(("keeps", "expected"), [(False, [0, 0, 0, 0]), (True, [2, 1, 3, 1])])
def test_an_answer_that_is_cut_off_is_counted_and_earns_nothing(base, keeps, expected, monkeypatch):
    texts = [["aaaa", "a", "a" * 9, "b"]]
    answer_with(monkeypatch, hf.AutoTokenizer.from_pretrained(base), texts, ended=False)
    settings = settings_for(base, PLAIN[:1], "toy_rewards:length", objective__reward_cut_answers=keeps)
    objective = objective_of("grpo", settings)
    rows = roll_out(objective)
    assert [answer.reward for answer in rows[0].counted] == expected
    assert loss_of(objective, rows)[1]["cut_off"] == 1


def test_among_negative_rewards_a_cut_answer_gets_the_lowest(base, monkeypatch):
    ids = answer_with(monkeypatch, hf.AutoTokenizer.from_pretrained(base), [["aa", "az", "azzz", "ab"]])
    ids[0][0].pop()
    rows = roll_out(objective_of("grpo", settings_for(base, PLAIN[:1])))
    assert [answer.reward for answer in rows[0].counted] == [-0.75, -0.5, -0.75, 0]


def test_a_reward_for_a_word_makes_the_word_common(tiny):
    start = train(tiny | {"train.steps": 60, "out": "start"}).folder
    rows = [
        {"prompt": f"The {animal} {verb} the"} for animal in support.ANIMALS[:3] for verb in support.VERBS
    ]
    settings = settings_for(start, rows, "toy_rewards:says_otter", train__steps=30, train__batch_size=32)
    run = train(settings | AS_IT_IS | {"optim.lr": 0.003}, "grpo")

    def share(model):
        texts = etude.load(model, quiet=True).generate(
            "The lynx sees the", samples=100, temperature=1, max_new_tokens=6, seed=0
        )
        return sum("otter" in text for text in texts) / 100

    assert share(start) < 0.3
    assert share(run) > 0.8
    assert series(run, "train/no_signal")[30] > 0.5


@pytest.mark.parametrize(
    ("reward", "right", "texts", "expected"),
    [
        ("exact", "ab", ["ab", "Ab", "ab.", "<think>b</think>ab"], [1, 0, 0, 1]),
        ("exact", ["ab", "c"], ["ab", "c", "abc", ""], [1, 1, 0, 0]),
        (None, "ab", ["ab", "x:ab", "b", ""], [1, 0, 0, 0]),
        (None, -7, ["-7", "2-9=-7.0", "7", "2-7"], [1, 0.8, 0, 0]),
        (None, "3+4=7\n#### 1,250", ["1250", "1250,not7", "\\boxed{1250}(2)", "x"], [1, 0, 1, 0]),
    ],
)
def test_the_built_in_rewards(base, reward, right, texts, expected, monkeypatch):
    answer_with(monkeypatch, hf.AutoTokenizer.from_pretrained(base), [texts])
    objective = objective_of("grpo", settings_for(base, [{"question": "cat?", "answer": right}], reward))
    assert [answer.reward for answer in roll_out(objective)[0].counted] == expected


@pytest.mark.parametrize(
    ("text", "number", "is_stated"),
    [
        ("42", 42, True),
        ("-$1,250.50", Fraction(-2501, 2), True),
        ("−3", -3, True),
        ("1e-05", Fraction(1, 100000), True),
        (r"so $\boxed{-\frac{3}{4}}$.", Fraction(-3, 4), True),
        (r"\boxed{x_1 = 1{,}500}", 1500, True),
        (r"\boxed{25\%}", 25, True),
        ("12 of 30\n#### 18", 18, True),
        ("It is .5.", Fraction(1, 2), True),
        ("#### Step 2\n95 + 58 = 153", 153, False),
        ("#### 7 million", 7, False),
        ("pages 5-12", 12, False),
        ("(2)-1", 1, False),
        ("1,2,3", 3, False),
        (r"7\pi", 7, False),
        *(
            (rf"\boxed{{{formula}}}", None, False)
            for formula in (r"3\sqrt{2}", "2^{10}", r"2\frac{1}{2}", "(7, 3)")
        ),
        ("1/0", None, False),
        ("9" * 5000, None, False),
        ("none", None, False),
    ],
)
def test_the_number_that_a_text_arrives_at(text, number, is_stated):
    assert (final_number(text), stated_number(text)) == (number, number if is_stated else None)


@pytest.mark.parametrize(
    ("answer", "weights"),
    [("-1,250", {"number": 0.8, "exact": 0.2}), ("So:\n#### 7", {"number": 1}), ("Oban", {"exact": 1})],
)
def test_the_default_reward_suits_the_right_answers(answer, weights):
    rows = [{"prompt": f"cat {number}:", "answer": answer} for number in range(9)]
    objective = objective_of("grpo", settings_for(saved_model(chat_tokenizer()), rows, None))
    assert {entry.name: entry.weight for entry in objective.options.reward} == weights


def test_a_function_gets_the_prompt_the_answer_and_the_whole_row():
    question = {"role": "user", "content": "High water?"}
    rows = [{"prompt": [question], "tools": TOOLS, "port": {"name": "Oban"}}]
    calls = []

    def spoil(prompt, answer, row):
        calls.append(json.dumps([prompt, row]))
        row["port"].clear()
        return torch.tensor(len(answer))

    train(settings_for(saved_model(chat_tokenizer()), rows, spoil, train__batch_size=4), "grpo")
    assert len(calls) > 4
    assert set(calls) == {json.dumps([[question], rows[0]])}


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("return 1 / 0", r"raised ZeroDivisionError at judge\.py, line 3"),
        ("return None", "returned None, and not a number"),
        ("return float('nan')", "returned nan"),
        ("return 10**400", "returned 1000"),
        ("return '1'", "returned '1'"),
        ("raise SystemExit(0)", "raised SystemExit"),
    ],
)
def test_a_function_that_fails_names_the_row_and_the_run_resumes_once_it_is_mended(base, body, problem):
    rows = [{"prompt": f"cat {number}:", "number": number} for number in range(9)]
    settings = settings_for(base, rows, "judge.py:score", train__steps=3, checkpoint__every=1) | AS_IT_IS
    good = "def score(prompt, answer, row):\n    return len(set(answer))\n"
    write("judge.py", good)
    last = objective_of("grpo", settings).splits().train[35].record.fields["number"]
    whole = train(settings | {"out": "whole"}, "grpo")
    write("judge.py", good.replace("\n", f"\n    if row['number'] == {last}:\n        {body}\n", 1))
    with pytest.raises(
        etude.DataError, match=rf"prompts\.jsonl, line {last + 1}: .*judge\.py:score {problem}"
    ):
        train(settings | {"out": "run"}, "grpo")
    assert etude.load("run", quiet=True).generate("cat", max_new_tokens=1) is not None
    write("judge.py", good)
    assert_same_bytes(train(settings | {"out": "run"}, "grpo"), whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [{"parallel.processes": 2}, {"parallel.processes": 2, "parallel.shard": True}]
)
def test_a_function_that_fails_on_another_rank_names_the_row(base, layout):
    write(
        "judge.py", "def score(prompt, answer, row):\n    return 1 / (not row['prompt'].startswith('wren'))\n"
    )
    with pytest.raises(etude.DataError, match=r"prompts\.jsonl, line 3: .*ZeroDivisionError"):
        train(settings_for(base, reward="judge.py:score") | layout, "grpo")


def test_a_branch_runs_no_function_that_its_command_does_not_name(base):
    write("stranger.py", "def score(prompt, answer, row):\n    return len(answer)\n")
    train(settings_for(base, reward="stranger.py:score", out="parent"), "grpo")
    branch = ("train", "grpo", "train.branch_from=parent", "train.steps=3")
    result = support.run(*branch)
    assert result.returncode == 2
    assert "objective.reward is code of its own" in result.stderr


@pytest.mark.parametrize("layout", [{}, *support.slow({"parallel.processes": 2, "parallel.shard": True})])
def test_a_reward_model_scores_with_its_own_tokenizer(base, layout):
    language_model = saved_model(chat_tokenizer(), "other")
    judge = hf.AutoModelForSequenceClassification.from_pretrained(language_model, num_labels=1)
    judge.save_pretrained("judge")
    (tokenizer := chat_tokenizer()).save_pretrained("judge")
    test = write_rows("test.jsonl", [{"prompt": "toad:"}, {"prompt": "lynx wakes:"}, {"prompt": "otter"}])
    rewards = [{"name": "judge", "weight": 2}, "toy_rewards:constant"]
    run = train(settings_for(base, PLAIN, rewards, data__test=test) | AS_IT_IS | layout, "grpo")
    for row in (rows := support.read_rows(next(run.folder.glob("predictions.*")))):
        chat = [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": row["prediction"]},
        ]
        score = judge(tokenizer.apply_chat_template(chat, return_tensors="pt").input_ids).logits.item()
        assert float(row["reward"]) == pytest.approx(2 * score + 0.25, abs=1e-4)
    assert len(rows) == 3
    assert run.metrics["test/reward"] == pytest.approx(2 * run.metrics["test/reward_model"] + 0.25, abs=1e-5)


def test_held_out_rewards_are_those_of_greedy_answers(base):
    rows = task_rows.instruct(30)
    settings = settings_for(base, rows, data__valid=0.3, optim__lr=0.003) | AS_IT_IS
    run = train(settings, "grpo")
    answered = support.read_rows(next(run.folder.glob("predictions.*")))
    texts = run.model.generate([row["prompt"] for row in answered], temperature=0, max_new_tokens=6)
    assert [row["prediction"] for row in answered] == texts
    rewards = [toy_rewards.early_letters("", text, {}) for text in texts]
    assert run.metrics["valid/reward"] == pytest.approx(sum(rewards) / len(rewards), abs=1e-6)


@pytest.mark.parametrize(("changes", "networks"), [({"model.lora.rank": 2}, 1), ({}, 2)])
def test_the_kl_penalty_takes_a_second_model_only_without_lora(base, changes, networks):
    objective = objective_of("grpo", settings_for(base, objective__beta=0.1) | changes)
    assert sum(isinstance(module, Network) for module in objective.modules()) == networks


def test_a_quantized_base_trains(base):
    tokenizer = hf.AutoTokenizer.from_pretrained(base)
    wide = saved_model(tokenizer, "wide", hidden_size=64)
    changes = {"model.lora.rank": 4, "model.quantize": "nf4", "objective.beta": 0.01, "optim.lr": 0.02}
    run = train(settings_for(wide, train__steps=25) | AS_IT_IS | changes, "grpo")
    rewards, kl = series(run, "train/reward"), series(run, "train/kl")
    assert kl[1] < 1e-8 < 0.01 < kl[25]
    assert rewards[25] > rewards[1] + 0.2


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [({"objective.max_new_tokens": 1}, "Most are cut off"), (AS_IT_IS, "Check the reward")],
)
def test_it_says_when_nothing_is_being_learned(base, changes, remedy):
    run = train(settings_for(base, reward="toy_rewards:says_otter", train__steps=30) | changes, "grpo")
    assert run.verdict.findings[0].title == "Nothing is being learned"
    history = (run.folder / "etude-history.jsonl").read_text(encoding="utf-8")
    assert history.count("Nothing is being learned") == 1
    assert remedy in history
    assert set(series(run, "train/grad_norm").values()) == {0}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"train.batch_size": 10}, etude.ConfigError, "multiple of objective.group_size=4"),
        ({"train.rollback.ratio": 2}, etude.ConfigError, "watches the loss"),
        ({"objective.reward": "exat"}, etude.ConfigError, "Did you mean exact"),
        ({"objective.reward": "judge.py"}, etude.ConfigError, "judge.py:FUNCTION"),
        ({"objective.reward": "toy_rewards:lenght"}, etude.ConfigError, "Did you mean length"),
        ({"objective.reward": "math:sqrt"}, etude.ConfigError, r"should take \(prompt, answer, row\)"),
        ({"objective.reward": lambda *_: 0}, etude.ConfigError, "define with def"),
        ({"objective.reward": [scaled(1), scaled(5)]}, etude.ConfigError, "both called .*:reward"),
        ({"objective.reward": ["a/my.py:f", "b/my.py:f"]}, etude.ConfigError, "both called my.py:f"),
        ({"objective.reward": None}, etude.DataError, "line 1: the reward `exact` needs a right answer"),
        ({"objective.reward": "base"}, etude.ModelError, "reward model"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(base, changes, error, message):
    with pytest.raises(error, match=message):
        train(settings_for(base) | changes, "grpo")
    assert not list(Path().glob("runs/*/metrics.jsonl"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": " ", "answer": "1"}, "the prompt is empty"),
        ({"prompt": "a", "answer": r"\boxed{7\sqrt{2}}"}, "a right answer that is a number"),
        ({"prompt": "a", "answer": None}, "the row has none"),
        (
            {"prompt": [*CHATS[0]["prompt"], {"role": "assistant", "content": "It is"}]},
            "ends in an assistant's",
        ),
    ],
)
def test_a_broken_row_is_named(base, row, message):
    rows = [{"prompt": "b", "answer": "2"}, row, {"prompt": "c", "answer": 3}]
    with pytest.raises(etude.DataError, match=f"line 2: .*{message}"):
        train(settings_for(base, rows, reward=None), "grpo")


def test_a_row_that_the_reward_model_cannot_read_is_named_before_the_run(base):
    hf.AutoModelForSequenceClassification.from_config(
        hf.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, num_labels=1)
    ).save_pretrained("judge")
    sentencepiece_tokenizer().save_pretrained("judge")
    rows = [*CHATS, CHATS[0] | {"tools": TOOLS}]
    with pytest.raises(etude.DataError, match=r"line 4: .*tools"):
        train(settings_for(saved_model(chat_tokenizer(), "chat"), rows, "judge"), "grpo")


def test_a_function_sees_the_markers_of_a_chat_that_are_special_tokens(monkeypatch):
    tokenizer, seen, written = chat_tokenizer(), [], "<tool_call>{}</tool_call>"
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"], special_tokens=True)
    ids = tokenizer.encode(written + tokenizer.eos_token, add_special_tokens=False)
    monkeypatch.setattr(grpo, "generate_on_replicas", lambda *_: [[ids] * 4])

    def reward(prompt, answer, row):
        seen.append(answer)
        return 0

    roll_out(objective_of("grpo", settings_for(saved_model(tokenizer), CHATS[:1], reward)))
    assert seen == [written]


@pytest.mark.parametrize("recipe", ["grpo", "dpo", "reward"])
def test_prompts_that_its_instruct_run_trained_on_are_not_held_out(recipe):
    rows = [
        {
            "system": "Add.",
            "question": f"{a} and {b}?",
            "answer": a + b,
            "chosen": f"So {a + b}",
            "rejected": "No",
        }
        for a in range(8)
        for b in range(8)
    ]
    common = {"data.train": write_rows("sums.jsonl", rows), "train.steps": 1, "data.valid": 0.25}
    tuning = common | {"model.pretrained": saved_model(chat_tokenizer()), "data.label_column": "chosen"}
    aligning = common | {"model.pretrained": train(tuning, "instruct").folder}
    tuned, aligned = (
        {record.place for record in objective_of(*run).records.splits["valid"]["sums"]}
        for run in (("instruct", tuning), (recipe, aligning))
    )
    assert aligned == tuned


def test_a_prompt_of_the_test_file_is_not_trained_on_with_another_answer(base):
    rows = [{"question": f"{number} and 1?", "answer": number + 1} for number in range(20)]
    test = write_rows("test.jsonl", [{"question": "3 and 1?", "answer": "#### 4"}])
    trained = objective_of("grpo", settings_for(base, rows, data__test=test)).records.train
    assert [record.fields["answer"] for record in trained] == [each for each in range(1, 21) if each != 4]


def test_rows_with_one_prompt_stay_in_one_split(base):
    rows = [{"question": f"Name {number}:", "answer": name} for number in range(20) for name in "abc"]
    splits = objective_of("grpo", settings_for(base, rows, data__valid=0.3)).records.splits
    trained, held_out = ({each.texts[0] for each in splits[name]["prompts"]} for name in ("train", "valid"))
    assert held_out
    assert not trained & held_out


def test_the_terminal_and_the_report_show_rewards_and_answers(base):
    rows = [{"prompt": f"<b>{number}"} for number in range(20)]
    settings = (
        settings_for(base, rows, train__steps=12, optim__lr=0.003, data__valid=0.2, out="run") | AS_IT_IS
    )
    printed = support.run("train", "grpo", *support.words(settings)).stderr
    assert re.search(r"step 12/12  reward -0\.\d+  answer tokens \d  no signal 0\.\d+", printed)
    assert printed.count("(best: reward ") == printed.count("(worst: reward ") == 2
    page = Path("run/report.html").read_text(encoding="utf-8")
    for shown in ("reward", "answer tokens", "no signal", "samples at step 10", "samples at step 1"):
        assert f">{shown}</h3>" in page
    assert "[worst: reward" in page
    assert "&lt;b&gt;" in page
    assert "loss diverged" not in page


def test_confidential_answers_are_shown_nowhere(base):
    rows = [{"prompt": f"secret {number}"} for number in range(20)]
    run = train(settings_for(base, rows, data__valid=0.2, data__confidential=True), "grpo")
    assert not any(b"secret" in path.read_bytes() for path in run.folder.rglob("*") if path.is_file())


def test_the_verdict_finds_a_reward_that_fell(base, monkeypatch):
    steps = [0]
    watching = support.after_each_step(monkeypatch, lambda run: steps.append(run.step))

    def fickle(prompt, answer, row):
        return 0.01 * len(answer) + (steps[-1] < 8)

    run = train(settings_for(base, reward=fickle, train__steps=18) | AS_IT_IS | watching, "grpo")
    assert [each.title for each in run.verdict.findings if each.level != "note"] == ["The reward fell"]


def test_the_plan_calls_no_reward_and_counts_the_cache_of_generation(base):
    write("judge.py", "def score(prompt, answer, row):\n    raise SystemError\n")
    settings = settings_for(base, reward="judge.py:score", objective__max_new_tokens=2000)
    small, large = (
        etude.plan("grpo", **settings | {"train.batch_size": size, "train.micro_batch_size": 1})
        for size in (4, 32)
    )
    assert "4 answers of up to 2,000 tokens" in str(small)
    cache = 32 * 2000 * 2 * 2 * 32 * 4  # rows, tokens, layers, keys and values, hidden size, bytes
    assert large.memory.activations > cache > small.memory.activations
