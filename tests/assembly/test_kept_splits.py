"""A run that goes on from another holds out what that one did, and nothing that it trained on."""

import shutil
from pathlib import Path

import pytest

import etude
from etude.assembly.build import load_run_inputs
from etude.config.settings import with_settings
from etude.runs.run_folder import RunFolder

from support import ROOT, decode_documents, prose, slow, train, write, write_rows

FIXTURES = ROOT / "tests" / "fixtures"
QUICK = {"train.steps": 2, "model.layers": 1, "data.valid": 0.2, "data.test": 0.1, "eval.max_batches": 1}


def words_by_side(run):
    """As the run reads them when it resumes. Every word of the tests' texts occurs once."""
    data = load_run_inputs(RunFolder(run.folder).config(), {}).corpus
    if hasattr(data, "splits"):
        return {
            split: {row.texts[0] for own in by.values() for row in own} for split, by in data.splits.items()
        }
    return {
        split: {
            word
            for view in getattr(data, split).values()
            for text in decode_documents(view, data.tokenizer)
            for word in text.split()
        }
        for split in ("train", "valid", "test")
    }


def branch(parent, recipe="gpt", out="branch", **changes):
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return train({"train.branch_from": parent, "train.steps": 4, "out": out} | changes, recipe)


def assert_kept(before, after):
    for split in ("valid", "test"):
        assert before[split] <= after[split]
        assert not after[split] & before["train"]
        assert not after[split] & after["train"]
    assert before["valid"]


def short_documents(name, count=150):
    return [prose(f"{name}{number}", 12) for number in range(count)]


@pytest.mark.parametrize("kind", ["documents", "books", "groups"])
def test_a_file_is_added_to_the_corpus(tiny, kind):
    def add(name):
        if kind == "books":
            return write(f"corpus/{name}.txt", prose(name, 3000))
        rows = [{"text": text, "author": f"{name}{n % 30}"} for n, text in enumerate(short_documents(name))]
        return write_rows(f"corpus/{name}.jsonl", rows)

    add("m")
    grouping = {"data.group_column": "author"} if kind == "groups" else {}
    before = words_by_side(train(tiny | QUICK | grouping | {"data.train": "corpus", "out": "parent"}))
    add("a")
    after = words_by_side(branch("parent"))
    assert_kept(before, after)
    new = {split: sum(word.startswith("a") for word in words) for split, words in after.items()}
    assert new["valid"] / sum(new.values()) == pytest.approx(0.2, abs=0.05)


def test_a_book_is_edited_and_added_to(tiny):
    write("book.txt", book := " " + prose("a", 6000))
    before = words_by_side(train(tiny | QUICK | {"data.train": "book.txt", "out": "parent"}))
    write("book.txt", f"{prose('preface', 300)}{book} {prose('sequel', 2000)}")
    assert_kept(before, words_by_side(branch("parent")))


@pytest.mark.parametrize("seed", [0, *slow(1, 2)])
def test_another_book_with_the_same_licence_is_new_but_for_that(tiny, seed):
    licence = prose("licence", 500)
    old, new = (write(f"{name}.txt", f"{prose(name, 5000)} {licence}") for name in "ab")
    before = words_by_side(
        train(tiny | QUICK | {"data.train": old, "out": "parent", "data.split_seed": seed})
    )
    after = words_by_side(branch("parent", data__train=new))
    assert sum(word.startswith("b_") for word in after["valid"]) == pytest.approx(1000, rel=0.25)
    # The passage in which the licence begins opens with the first book's own words, and is not found.
    assert len(after["valid"] & before["train"]) < 60


def test_a_branch_of_a_branch_remembers_text_that_its_parent_did_not_read(tiny):
    first, second = (write_rows(f"{name}.jsonl", short_documents(name)) for name in "ab")
    before = words_by_side(train(tiny | QUICK | {"data.train": first, "out": "parent"}))
    branch("parent", data__train=second)
    both = write_rows("both.jsonl", sorted(short_documents("a") + short_documents("b"), key=len))
    assert_kept(before, words_by_side(branch("branch", out="third", data__train=both, train__steps=6)))


def test_rows_are_added_to_a_table(tiny):
    def table(names):
        texts = [text for name in names for text in short_documents(name, 50)]
        return write_rows(
            "rows.jsonl", [{"text": text, "label": "xy"[n % 2]} for n, text in enumerate(texts)]
        )

    before = words_by_side(train(tiny | QUICK | {"data.train": table("m"), "out": "parent"}, "classify"))
    table("am")
    after = words_by_side(branch("parent", "classify"))
    assert_kept(before, after)
    assert len(after["valid"]) == 2 * len(before["valid"])


def test_fine_tuning_a_run_keeps_its_split_too(tiny):
    write_rows("corpus/m.jsonl", short_documents("m"))
    before = words_by_side(train(tiny | QUICK | {"data.train": "corpus", "out": "parent"}))
    write_rows("corpus/a.jsonl", short_documents("a"))
    data = {"data.train": "corpus", "data.valid": 0.2, "data.test": 0.1}
    assert_kept(
        before, words_by_side(train(data | {"model.pretrained": "parent", "train.steps": 2}, "finetune"))
    )


def labelled(name):
    return [{"text": text, "label": "xy"[n % 2]} for n, text in enumerate(short_documents(name))]


@pytest.mark.parametrize(("first", "second"), [("gpt", "finetune"), *slow(("classify", "classify"))])
@pytest.mark.parametrize("held_out", ["drawn", "files"])
def test_a_run_from_a_model_trains_on_none_of_its_held_out_data(tiny, first, second, held_out):
    rows = labelled("a")
    data = {"data.train": write_rows("all.jsonl", rows), "train.steps": 2}
    files = {
        "data.valid": write_rows("valid.jsonl", rows[:20]),
        "data.test": write_rows("test.jsonl", rows[20:40]),
    }
    own = files if held_out == "files" else {"data.test": 0.1}
    before = words_by_side(train(tiny | data | own | {"out": "parent"}, first))
    later = data | {"model.pretrained": "parent"}
    after = words_by_side(train(later, second))
    assert before["valid"] and before["valid"] <= after["valid"]
    assert before["test"] and before["test"] == after["test"]
    assert not (before["valid"] | before["test"]) & after["train"]
    assert before["test"] <= words_by_side(train(later | {"data.test": 0}, second))["train"]


def test_validating_on_what_the_starting_model_trained_on_is_told(tiny, capsys):
    texts = short_documents("a")
    data = {"data.train": write_rows("all.jsonl", texts), "train.steps": 2}
    train(tiny | data | {"out": "parent"})
    known = {"data.valid": write_rows("valid.jsonl", texts[:30]), "model.pretrained": "parent"}
    etude.train("finetune", **data | known)
    assert "scores will flatter the model" in capsys.readouterr().err


@pytest.mark.parametrize("change", [{"data__valid": 0.4}, {"data__split_seed": 1}])
def test_a_branch_cannot_split_the_same_data_anew(tiny, change):
    train(tiny | QUICK | {"out": "parent"})
    with pytest.raises(etude.ConfigError, match=f"cannot change {next(iter(change)).replace('__', '.')}"):
        branch("parent", **change)


def test_a_branch_without_validation_trains_on_everything(tiny):
    path = write_rows("a.jsonl", short_documents("a"))
    before = words_by_side(train(tiny | QUICK | {"data.train": path, "out": "parent"}))
    after = words_by_side(branch("parent", data__valid=0))
    assert (after["train"], after["test"]) == (before["train"] | before["valid"], before["test"])


def test_a_checkpoint_on_its_own_knows_its_split_only_while_its_data_is_as_it_was(tiny):
    write_rows("corpus/m.jsonl", short_documents("m"))
    before = words_by_side(train(tiny | QUICK | {"data.train": "corpus", "out": "parent"}))
    shutil.copytree("parent/checkpoints/step-2", "copy")
    shutil.rmtree("parent")
    more = write_rows("more.jsonl", short_documents("a"))
    assert_kept(before, words_by_side(branch("copy", data__train=[more, "corpus"])))
    shutil.move(more, "corpus")
    with pytest.raises(etude.ConfigError, match="what it trained on is not known"):
        branch("copy", out="other")


def test_a_run_whose_record_is_damaged_is_not_split_again(tiny):
    train(tiny | {"out": "run", "train.stop_at": 1})
    write("run/etude-split.safetensors", b"other")
    with pytest.raises(etude.InputError, match=r"etude-split\.safetensors is missing or damaged"):
        train(tiny | {"out": "run"})


def test_a_branch_keeps_the_split_of_a_run_of_format_1():
    shutil.copytree(FIXTURES / "0.3.0", ".", dirs_exist_ok=True)

    def held_out(folder):
        config = with_settings(RunFolder(Path(folder)).config(), {"out": folder})
        data = load_run_inputs(config, {}).corpus
        return decode_documents(data.valid["text"], data.tokenizer)

    more = write("a.txt", prose("a", 300))
    assert held_out(branch("gpt", data__train=[more, "text.txt"], train__steps=9).folder) == held_out("gpt")


def test_a_teacher_that_was_trained_with_another_split_is_told_of(tiny, capsys):
    data = {"data.train": write_rows("all.jsonl", short_documents("a")), "train.steps": 2}
    train(tiny | data | {"out": "teacher"})
    etude.train("distill", **data | {"objective.teacher": "teacher", "data.split_seed": 1})
    assert "with another data.split_seed" in " ".join(capsys.readouterr().err.split())
