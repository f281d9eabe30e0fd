"""A card's licence, and its example for each kind of model, which is run as it is written."""

import shlex
import shutil
import subprocess
from pathlib import Path

import post_training
import pytest
import stock_models
import transformers as hf
from huggingface_hub import ModelCard
from test_model_card import MARKDOWN, loaded_by_its_card, text_of

import etude
from benchmarks import llama_programs
from etude.hf.model_license import read_license
from etude.reporting.model_card import Provenance, point_card_at_hub, write_card

import bases
import chat_models
import support
from support import write

TERMS = {"license": "other", "license_name": "own-1.0", "license_link": "https://example.org/terms"}
HOSTILE_PATTERN = '```\n## Scores\n<img src=x> "\\ {{braces}} {review text}: {b}'


def front_matter(**fields):
    return "---\n" + "".join(f"{key}: {value}\n" for key, value in fields.items()) + "---\n"


def terms_of(folder):
    return {key: value for key, value in ModelCard(text_of(folder)).data.to_dict().items() if "licen" in key}


def tuned_on_answers(base, recipe="instruct", **settings):
    rows = [{"prompt": f"Who is {n}?", "completion": "The cat."} for n in range(12)]
    if recipe == "dpo":
        rows = [{"prompt": row["prompt"], "chosen": "The cat.", "rejected": "No."} for row in rows]
    data = support.write_rows("answers.jsonl", rows)
    settings = bases.tuning(data, model__pretrained=base, data__seq_len=256, train__steps=1, **settings)
    if recipe == "grpo":
        settings |= {"objective.group_size": 2, "objective.max_new_tokens": 2, "objective.reward": "exact"}
    return support.train(settings, recipe).folder


@pytest.fixture
def chat_base():
    return chat_models.saved_model(post_training.chat_tokenizer(), context=256)


def prompt_in_example(folder):
    names = loaded_by_its_card(folder)
    assert len(names["written"]) > names["inputs"]["input_ids"].size(1)
    return names["tokenizer"].decode(names["inputs"]["input_ids"][0])


def test_a_licence_goes_through_runs_checkpoints_adapters_and_exports(stories):
    bases.saved(bases.small(hf.LlamaForCausalLM))
    write("start/README.md", front_matter(**TERMS))
    first = support.train(bases.tuning(stories, model__lora__rank=2, checkpoint__every=1))
    made = [first.folder / "model", first.folder / "adapter", etude.export("start", "copy", quiet=True)]
    write("run/adapter/README.md", front_matter(library_name="peft"))  # as `peft` would have left it
    made[1] = etude.export(support.find_checkpoint(first, 1), "early", format="peft", quiet=True)
    starts = ["run/adapter", str(support.find_checkpoint(first, 1)), "copy"]
    for number, start in enumerate(starts):
        settings = bases.tuning(stories, model__pretrained=start, out=f"next-{number}", train__steps=1)
        made.append(support.train(settings).folder / "model")
    shutil.rmtree("start")
    made.append(etude.export("next-1", "half", dtype="bf16", quiet=True))
    assert [terms_of(folder) for folder in made] == [TERMS] * len(made)
    assert "has the licence `own-1.0`, at `https://example.org/terms`." in text_of("half")


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ("\ufeff---\r\nlicense: mit\r\n---\r\n", {"license": "mit"}),
        (front_matter(license="[mit, apache-2.0]"), {"license": ["mit", "apache-2.0"]}),
        (front_matter(license="other", license_link="LICENSE"), {"license": "other"}),
        (front_matter(license="other", license_link="https://ada:hunter2@host/a"), {"license": "other"}),
        (front_matter(license='"mit\\n## Scores"'), {}),
        (front_matter(license="{a: b}"), {}),
        (front_matter(license="[unclosed"), {}),
        ("# No front matter\n---\nlicense: mit\n---\n", {}),
    ],
)
def test_only_a_sound_licence_is_repeated(card, expected):
    Path("README.md").write_bytes(card.encode())
    assert read_license(Path("README.md")) == expected


@pytest.mark.parametrize("recipe", ["instruct", *support.slow("dpo", "grpo")])
def test_a_chat_model_and_its_adapter_show_a_chat(recipe, chat_base):
    run = tuned_on_answers(chat_base, recipe, model__lora__rank=2)
    for folder in (run / "model", run / "adapter", etude.export(chat_base, "untuned", quiet=True)):
        assert prompt_in_example(folder).endswith("station?<|im_end|>\n<|im_start|>assistant\n")
        assert "# Chat model" in text_of(folder)


def test_a_base_model_with_a_template_shows_no_chat():
    tokenizer = chat_models.tokenizer_for(chat_models.published("qwen2_5"))  # it does not stop at <|im_end|>
    folder = etude.export(chat_models.saved_model(tokenizer, context=16), "copy", quiet=True)
    assert prompt_in_example(folder).endswith("The")


@pytest.mark.parametrize(
    ("pattern", "prompt"),
    [
        ("Summarise: {dialogue}", "Summarise: _"),
        ("{a.b} and {0}", "_ and _"),
        (HOSTILE_PATTERN, '```\n## Scores\n<img src=x> "\\ {braces} _: _'),
    ],
)
def test_the_example_writes_its_prompt_in_the_pattern(pattern, prompt, chat_base):
    folder = etude.export(chat_base, "copy", quiet=True)
    bases.edit_json(folder / "tokenizer_config.json", etude_pattern=pattern)
    bases.edit_json(folder / "config.json", max_position_embeddings=8)
    write_card(folder, Provenance())
    assert loaded_by_its_card(folder)["messages"][0]["content"] == prompt.replace(
        "_", "The station is past the bridge."
    )
    tokens = MARKDOWN.parse(ModelCard(text_of(folder)).text)
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "code_inline"}
    assert pattern.replace("\n", "\\n") in [child.content for child in inline]
    assert Provenance.from_saved(str(folder)).sections == {}


def test_a_runs_pattern_and_system_prompt_reach_the_example(chat_base):
    given = {"objective__pattern": "Answer: {prompt}", "objective__system": "Be brief."}
    run = tuned_on_answers(chat_base, model__lora__rank=2, **given)
    for folder in (run / "model", run / "adapter"):
        prompt = prompt_in_example(folder)
        assert "system\nBe brief." in prompt and "user\nAnswer: The station" in prompt
        assert "in the pattern `Answer: {prompt}`" in text_of(folder)


def test_whisper_names_its_language():
    stock_models.saved("whisper")
    write_card(Path("start"), Provenance())
    assert ModelCard(text_of("start")).data.language is None  # it detects each recording's
    for named in ("de", "<|de|>", "german"):
        bases.edit_json("start/generation_config.json", language=named)
        write_card(Path("start"), Provenance())
        assert ModelCard(text_of("start")).data.language == ["de"] and "speech in German." in text_of("start")


def test_one_row_is_singular(tune):
    valid = support.write_rows("one.jsonl", [{"text": "the cat", "label": "a"}])
    rows = support.write_rows(
        "rows.jsonl", [{"text": f"the cat {n}", "label": "ab"[n % 2]} for n in range(8)]
    )
    text = text_of(tune("classify", rows, data__valid=valid, train__steps=1).folder / "model")
    assert "| 8 rows |" in text and "| 1 row |" in text


def llama_cpp(program):
    return llama_programs.find(program) or pytest.skip("needs llama.cpp")


@pytest.mark.parametrize(("recipe", "program"), [("gpt", "llama-completion"), ("chat", "llama-cli")])
def test_a_gguf_card_runs_llama_cpp(recipe, program, base):
    pytest.importorskip("gguf")
    model = base("gpt")
    if recipe == "chat":
        rows = support.write_rows(
            "chats.jsonl", [{"prompt": f"the {n}", "completion": "cat"} for n in range(9)]
        )
        settings = bases.tuning(rows, model__pretrained=model, data__seq_len=64, objective__chat=True)
        model = support.train(settings, "instruct")
    folder = etude.export(model, "gguf", format="gguf", quiet=True)
    card = ModelCard(text_of(folder))
    assert (card.data.library_name, card.data.pipeline_tag) == ("gguf", "text-generation")
    assert card.data.tags == ["etude", "gguf", "llama.cpp", "ollama"]
    point_card_at_hub(folder, "ada/tiny")
    code = next(token.content for token in MARKDOWN.parse(text_of(folder)) if token.type == "fence")
    download, run, create, _ = map(shlex.split, code.splitlines())
    assert download[:5] == ["hf", "download", "ada/tiny", "model.gguf", "Modelfile"]
    assert run[0] == program and (folder / create[-1]).is_file()
    command = [llama_cpp(program), *run[1:], "--threads", "1"]
    ended = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
    assert ended.returncode == 0, ended.stderr
