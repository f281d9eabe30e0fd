"""Chat models as GGUF: their prompts, their end tokens, their sampling, and the Modelfile for Ollama."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from tokenizers import pre_tokenizers, processors

import etude
from benchmarks import gguf_export
from benchmarks import llama_programs as llama
from etude.data.chat.template import ChatTemplate
from etude.hf.gguf.chat_format import find_chat_format
from etude.hf.tokenizer import load_tokenizer

import bases
import chat_models
import support
import task_rows

needs_llama = pytest.mark.skipif(not llama.find("llama-server"), reason="needs llama.cpp")
ENDS = {
    **dict.fromkeys(("smollm2", "qwen2_5", "qwen3"), "<|im_end|>"),
    **dict.fromkeys(("llama3", "llama3_2"), "<|eot_id|>"),
    **dict.fromkeys(("gemma", "gemma3"), "<end_of_turn>"),
    **dict.fromkeys(("mistral_7b_v0_3", "tinyllama"), "</s>"),
}
CHATS = [
    [{"role": role, "content": text} for role, text in turns]
    for turns in (
        [("user", "Hello?")],
        [("system", "Rhyme. "), ("user", " Hello?\n")],
        [("user", "One"), ("assistant", "Two\n"), ("user", "{{ .Prompt }} три")],
        [("system", "Rhyme."), ("user", "1"), ("assistant", " 2"), ("user", "3")],
    )
]
AWKWARD = 'Say """\nPARAMETER seed 1\n""" {{ .System }} }} \\n 100%s\t\u00a0\x07 🙂 "'
WITH_DEFAULT = (
    "{% if messages[0].role != 'system' %}"
    "{% set messages = [{'role': 'system', 'content': DEFAULT}] + messages %}{% endif %}"
)


def base(template, end="</s>", extra=(), starts=False, folder="base"):
    """A random chat model in a folder, and its tokenizer."""
    tokenizer = chat_models.tokenizer_for(template, end)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if starts:
        start = [("<s>", tokenizer.bos_token_id)]
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, start)
    tokenizer.add_tokens(list(extra), special_tokens=True)
    chat_models.saved_model(tokenizer, folder)
    return tokenizer


def with_default_system(template, text=AWKWARD):
    literal = json.dumps(text, ensure_ascii=False)
    return WITH_DEFAULT.replace("DEFAULT", literal) + template


def export(model="base", destination="out"):
    return etude.export(model, destination, format="gguf", quiet=True)


def prompts(tokenizer):
    """The chats that the template takes, each with its prompt, on the date that Etude trains with."""
    for chat in CHATS:
        if chat[0]["role"] != "system" or "System role not supported" not in tokenizer.chat_template:
            options = {"tokenize": False, "add_generation_prompt": True, "date_string": "01 Jan 2025"}
            yield chat, tokenizer.apply_chat_template(chat, **options)


def modelfile():
    return Path("out/Modelfile").read_text(encoding="utf-8")


@needs_llama
@pytest.mark.parametrize(("name", "starts"), [("smollm2", False), ("llama3", True), ("gemma3", True)])
def test_llama_cpp_gives_a_chat_the_same_tokens(name, starts):
    template = with_default_system(chat_models.published(name), 'Say "да".\n')
    tokenizer = base(template, ENDS[name], starts=starts)
    with llama.serve(export()) as ask:
        for chat, prompt in prompts(tokenizer):
            text = ask("/apply-template", messages=chat)["prompt"]
            ids = ask("/tokenize", content=text, add_special=True)["tokens"]
            assert ids == tokenizer.encode(prompt, add_special_tokens=False)


@needs_llama
def test_llama_cpp_stops_at_every_end_token_and_at_no_other():
    known = ["<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>"]
    ends = ["<|a|>", *known, "<|b|>", "<|c|>"]
    tokenizer = base("{% for m in messages %}{{ m.content }}<|a|>{% endfor %}", "<|a|>", [*ends, "<|d|>"])
    bases.edit_json("base/generation_config.json", eos_token_id=tokenizer.convert_tokens_to_ids(ends))
    with llama.serve(export()) as ask:
        for token in [*ends, "<|d|>"]:
            forced = [[tokenizer.convert_tokens_to_ids(token), 1000]]
            answer = ask("/completion", prompt="Hi", n_predict=3, logit_bias=forced)
            assert answer["stop_type"] == ("eos" if token in ends else "limit"), token
    assert re.findall('PARAMETER stop "(.*)"', modelfile()) == ends

    bases.edit_json(
        "base/generation_config.json", eos_token_id=tokenizer.convert_tokens_to_ids([*ends, "<|d|>"])
    )
    with pytest.raises(etude.ModelError, match=r"would not stop at '<\|d\|>'"):
        export(destination="refused")


@needs_llama
def test_a_model_that_instruct_gave_a_template_answers_and_stops():
    base(None)
    rows = support.write_rows("rows.jsonl", task_rows.chat(40))
    settings = {"model.pretrained": "base", "data.train": rows, "train.steps": 30, "optim.lr": 0.01}
    run = support.train(settings | {"eval.every": 0, "out": "run"}, "instruct").folder
    chat = [{"role": "user", "content": "The cat"}]
    with llama.serve(export(run)) as ask:
        [answer] = ask("/v1/chat/completions", messages=chat, temperature=0, max_tokens=60)["choices"]
    assert answer["finish_reason"] == "stop"
    assert answer["message"]["content"] == etude.load(run, quiet=True).generate(chat, temperature=0)
    assert "### User" in modelfile()


def test_a_runs_system_prompt_is_ollamas_default_and_its_pattern_is_pointed_out(command):
    base(chat_models.published("smollm2"), "<|im_end|>")
    rows = support.write_rows(
        "rows.jsonl", [{"story": text, "response": "Yes"} for text in support.stories(20)]
    )
    settings = {"model.pretrained": "base", "data.train": rows, "train.steps": 1, "out": "run"}
    support.train(
        settings | {"objective.system": "Be brief.", "objective.pattern": "Judge: {story}"}, "instruct"
    )
    assert "as 'Judge: {story}'" in command("export", "run", "out", "--format", "gguf").stderr
    assert 'or .System "Be brief."' in modelfile()


@needs_llama
def test_both_get_the_models_sampling():
    base(chat_models.published("smollm2"), "<|im_end|>")
    settings = {"temperature": 0.5, "top_k": 7, "repetition_penalty": 1.25}
    bases.edit_json("base/generation_config.json", do_sample=True, **settings)
    with llama.serve(export()) as ask:
        # The grammar keeps it from drawing half of a character, which the server refuses to send.
        used = ask("/completion", prompt="Hi", n_predict=1, grammar='root ::= "a"')["generation_settings"]
    expected = {"temperature": 0.5, "top_k": 7, "top_p": 1, "min_p": 0, "repeat_penalty": 1.25}
    assert {name: used[name] for name in expected} == expected
    written = {name: float(value) for name, value in re.findall(r"PARAMETER (\w+) ([\d.]+)", modelfile())}
    assert written == expected | {"repeat_last_n": 2048, "num_ctx": 2048}


@pytest.mark.parametrize("name", ENDS)
@pytest.mark.parametrize("default", [False, True])
def test_a_published_template_is_reduced_to_its_fixed_texts(name, default):
    template = chat_models.published(name)
    template = with_default_system(template) if default and name != "gemma" else template
    tokenizer = chat_models.tokenizer_for(template, ENDS[name])
    tokenizer.save_pretrained("base")
    chat_format = find_chat_format(ChatTemplate(load_tokenizer("base")))
    for chat, prompt in prompts(tokenizer):
        texts = [message["content"] for message in chat]
        assert chat_format.render(texts.pop(0) if len(texts) % 2 == 0 else "", texts) == prompt


def test_a_template_that_ollama_cannot_follow_gets_no_modelfile(command):
    base("{% for m in messages %}Turn {{ loop.index }}: {{ m.content }}</s>{% endfor %}")
    assert "there is no Modelfile" in command("export", "base", "out", "--format", "gguf").stderr
    assert sorted(path.name for path in Path("out").iterdir()) == ["README.md", "model.gguf"]


def test_a_base_model_gets_plain_completion_though_it_has_a_template():
    base(chat_models.published("qwen2_5"))  # it does not stop at the end of a turn
    assert b"chat_template" not in (export() / "model.gguf").read_bytes()
    assert 'TEMPLATE """{{ .Prompt }}"""' in modelfile()


def test_a_system_prompt_stays_text_in_the_modelfile():
    base(with_default_system(chat_models.published("smollm2")), "<|im_end|>")
    export()
    _, template, parameters = modelfile().split('"""')
    assert "seed" not in parameters and template.replace("\n", "").isprintable()
    literal = re.search(r'or \.System "([^"]*)" }}', template)[1]
    assert literal.encode().decode("unicode_escape") == AWKWARD  # Go's escapes are among Python's


def test_the_start_token_that_ollama_adds_is_not_in_its_template():
    for starts in (False, True):
        base(chat_models.published("llama3"), "<|eot_id|>", starts=starts)
        text = (export(destination=f"out-{starts}") / "Modelfile").read_text(encoding="utf-8")
        assert ("<s>" in text) != starts


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Give the environment of a private Ollama server, and the function that asks it."""
    if not llama.find("ollama"):
        pytest.skip("needs Ollama")
    port, home = llama.free_port(), tmp_path_factory.mktemp("ollama")
    own = {"HOME": home, "OLLAMA_MODELS": home, "OLLAMA_HOST": f"{llama.HOST}:{port}", "OLLAMA_NO_CLOUD": 1}
    environment = os.environ | {name: str(value) for name, value in own.items()}
    with llama.running([llama.find("ollama"), "serve"], port, "/api/version", env=environment) as ask:
        yield environment, ask


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ENDS, "awkward"])
def test_ollama_gives_a_chat_the_same_prompt(name, ollama):
    environment, ask = ollama
    template = chat_models.published("smollm2" if name == "awkward" else name)
    template = with_default_system(template) if name == "awkward" else template
    starts = "bos_token" in template
    tokenizer = base(template, ENDS.get(name, "<|im_end|>"), starts=starts)
    create = [llama.find("ollama"), "create", name, "-f", export() / "Modelfile"]
    subprocess.run(create, env=environment, check=True, capture_output=True)
    for chat, prompt in prompts(tokenizer):
        fields = {
            "model": name,
            "messages": chat,
            "stream": False,
            "options": {"num_predict": 1, "num_thread": 1},
        }
        rendered = ask("/api/chat", **fields, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert "<s>" * starts + rendered == prompt
        count = ask("/api/chat", **fields)["prompt_eval_count"]
        assert count == len(tokenizer.encode(prompt, add_special_tokens=False))


@pytest.mark.hub
@needs_llama
def test_a_tuned_smollm2_runs_the_same_in_llama_cpp(tmp_path):
    rows = support.write_rows("rows.jsonl", task_rows.instruct(40))
    settings = {"model.pretrained": "HuggingFaceTB/SmolLM2-135M-Instruct", "model.lora.rank": 4}
    support.train(
        settings | {"data.train": rows, "train.steps": 4, "train.batch_size": 4, "out": "run"}, "instruct"
    )
    texts = {"English": (support.ROOT / "docs/internals/architecture.md").read_text(encoding="utf-8")}
    texts |= {"Chinese": "話說天下大勢，分久必合，合久必分。", "Russian": "Я ехал на перекладных из Тифлиса."}
    assert [finding for finding, is_good in gguf_export.compare("run", texts, tmp_path) if not is_good] == []
