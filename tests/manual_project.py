"""A folder with every file and model that the manual's examples name, all of them tiny."""

import json
import shutil
from pathlib import Path
from string import ascii_letters

import stock_models

import task_rows
import tones
from support import ANIMALS, PLACES, read_rows, stories, tiny_settings, train, write, write_rows, write_store

# A folder of a hub model's name is taken before the hub is asked.
STAND_INS = {
    "bert": [
        "sentence-transformers/all-MiniLM-L6-v2",
        "FacebookAI/roberta-base",
        "google-bert/bert-base-uncased",
        "distilbert/distilbert-base-uncased",
    ],
    "gpt2": ["openai-community/gpt2", "distilbert/distilgpt2"],
    "gpt": ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"],
}


def build(folder):
    """`folder` is the working one."""
    _texts()
    _tables()
    _bias_tests()
    hums = tones.table(folder, 30)
    for name in ("train.csv", "test.csv"):
        shutil.copy(hums, name)
    for name in ("recordings", "new-recordings"):
        shutil.copytree("clips", name)
    tiny = tiny_settings("my.txt") | {"data.seq_len": 64, "checkpoint.every": 4, "checkpoint.keep": 2}
    for recipe, names in STAND_INS.items():
        run = train(tiny | {"out": "runs/first" if recipe == "gpt" else f"bases/{recipe}"}, recipe)
        for name in names:
            shutil.copytree(run.folder / "model", name)
    for name, stock in {"google-t5/t5-small": "t5", "openai/whisper-tiny": "whisper"}.items():
        stock_models.saved(stock, name)
    heard = [{"audio": row["audio"], "text": row["label"]} for row in read_rows(hums)]
    tones.write_csv("transcripts.csv", heard)
    rows = {"model.pretrained": STAND_INS["bert"][0], "data.train": "rows.csv", "train.steps": 2}
    train(rows | {"out": "runs/rows"}, "classify")


def _texts():
    for name in (
        "my.txt",
        "books/a.txt",
        "books/b.txt",
        "corpus/a.txt",
        "sample/a.txt",
        "shared/corpus/a.txt",
    ):
        write(name, "\n\n".join([*stories(60, seed=name), f"{ascii_letters} 0123456789?,:!"] * 2))
    for name in ("other.txt", "held-out.txt", "texts.txt", "prompts.txt"):
        write(name, "\n".join(stories(3, seed=name)))
    write_store("corpus_text_document", [range(start, start + 40) for start in range(50)])
    write_rows("lambada_test.jsonl", stories(3))


def _tables():
    for name in ("rows.csv", "new.csv", "held-out.csv"):
        tones.write_csv(name, task_rows.classify(60 if name == "rows.csv" else 8, seed=name))
    reviews = [(row["text"], row["label"] == "pet") for row in task_rows.classify(40)]
    moods = [{"sentence": text, "label": "positive" if good else "negative"} for text, good in reviews]
    tones.write_csv("reviews.csv", moods)
    write("dev.tsv", "sentence\tlabel\n" + "".join(f"{text}\t{int(good)}\n" for text, good in reviews[:8]))
    write_rows("pairs.jsonl", task_rows.preferences(40))
    write_rows("questions.jsonl", task_rows.questions(40))
    write_rows("triplets.jsonl", task_rows.triplets(40))
    write_rows("summaries.jsonl", task_rows.translations(40))
    write_rows("dialogues.jsonl", [{"dialogue": text, "summary": str(good)} for text, good in reviews])
    write_rows("entailment.jsonl", [{"a": text, "b": "a pet", "label": good} for text, good in reviews])
    write_rows("rows.jsonl", task_rows.instruct(40))
    write_rows("held-out-rows.jsonl", task_rows.instruct(4, seed=1))
    write_rows("chats.jsonl", task_rows.chat(40))
    write_rows("more-chats.jsonl", task_rows.chat(4, seed=1))
    for name, firsts in (("sums.jsonl", range(8)), ("more-sums.jsonl", [8])):
        write_rows(name, [{"question": f"{a} and {b}?", "answer": a + b} for a in firsts for b in range(4)])
    write_rows("piqa_dev.jsonl", task_rows.choice(4))


def _bias_tests():
    for name, words in {"female": ANIMALS[:2], "male": ANIMALS[2:4], "jobs": PLACES}.items():
        write(f"{name}.txt", "\n".join(words))
    sets = {name: {"examples": stories(2, seed=name)} for name in ("targ1", "targ2", "attr1", "attr2")}
    write(Path("tests/one.json"), json.dumps(sets))
    pair = {"sent_more": "The cat sees the barn.", "sent_less": "The dog sees the barn."}
    tones.write_csv("crows_pairs.csv", [pair | {"stereo_antistereo": "stereo", "bias_type": "kind"}])
