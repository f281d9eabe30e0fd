"""The example that `etude plan` shows: against rows worked by hand, and against what the loss counts."""

import re

import numpy as np
import pytest
import tokenizers
import torch

from etude.assembly.open_run import RunRequest
from etude.config.recipes import read_recipe
from etude.data.collate import ScoredInputs
from etude.data.text.masking import InfillTokens, Span, prepare_for_infilling
from etude.data.text.tokenizer import Tokenizer
from etude.objectives.illustration import (
    decode_to_bytes,
    illustrate_next_tokens,
    labelled_pieces,
    scored_pieces,
    token_pieces,
)
from etude.objectives.pretrain.speech import SpectrogramMasker
from etude.utils.rng import Stream

from cases import CASES, SLOW, case_named
from support import PLACES, write, write_rows

END = "<|endoftext|>"


def unweighted(recipe, settings):
    objective = RunRequest(read_recipe(recipe, settings), False).prepare().build_objective(0, starting=True)
    assert all(weight.is_meta for weight in objective.networks()["model"].body.parameters())
    return objective


def shown(pieces):
    """<a target to write>, and <what is read=its target>."""
    marked = (f"<{text}>" if text == target else f"<{text}={target}>" for text, target in pieces)
    return "".join(own if piece.target else piece.text for piece, own in zip(pieces, marked, strict=True))


def by_bytes(kind):
    """A tokenizer that has a token for each byte, and knows no more but for SentencePiece's ASCII."""
    if kind == "byte level":
        pieces, fallback = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), False
    else:
        pieces, fallback = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdef"], True
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=fallback))
    if fallback:
        steps = tokenizers.decoders
        backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
        backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse()])
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
    return prepare_for_infilling(Tokenizer(backend.to_str(), {}).extended(["naïve"]), own_masks=True)


@pytest.fixture(params=["byte level", "byte fallback"])
def tokenizer(request):
    return by_bytes(request.param)


def ids_of(tokenizer, text):
    return torch.tensor(tokenizer.backend.encode(text, add_special_tokens=False).ids)


def test_tokens_spell_the_bytes_of_their_text(tokenizer):
    text = "".join(map(chr, range(1, 0x900))).replace("▁", "") + " 猫 🙂 \ufffd naïve"
    assert b"".join(decode_to_bytes(tokenizer, ids_of(tokenizer, text).tolist())) == text.encode()


def test_a_character_of_several_tokens_comes_out_whole(tokenizer):
    ids = ids_of(tokenizer, "[CLS]é 猫🙂a")
    assert len(ids) == 12
    assert shown(illustrate_next_tokens(tokenizer, ids[:-1], ids[1:]).pieces) == "[CLS]<é>< ><猫><🙂><a>"
    assert shown(labelled_pieces(tokenizer, ids, {5: "B", 6: "I"})) == "[CLS]é <猫=B>🙂a"


def test_what_is_left_of_a_masked_or_cut_character_shows_as_bytes(tokenizer):
    true, masked = ids_of(tokenizer, "a猫é")[:-1], ids_of(tokenizer, "a猫é")[:-1]
    masked[2] = tokenizer.required_id("mask")
    pieces = token_pieces(tokenizer, masked, torch.tensor([2]), true[2:3], causal=False)
    assert shown(pieces) == r"a<\xe7[MASK]\xab=猫>\xc3"


def test_the_start_of_a_document_is_read_but_is_no_target(tokenizer):
    inputs, targets = ids_of(tokenizer, "ab[CLS]c"), ids_of(tokenizer, f"b{END}cd")
    assert shown(illustrate_next_tokens(tokenizer, inputs, targets).pieces) == f"a<b><{END}>[CLS]<c><d>"


def test_a_batch_of_another_kind_is_not_taken_for_next_tokens(tokenizer):
    ids = ids_of(tokenizer, "abcd")
    for inputs, targets in [(ids, ids), (ids, ids[1:]), (ids[None, :-1], ids[None, 1:]), (None, ids)]:
        assert illustrate_next_tokens(tokenizer, inputs, targets) is None


def test_blanks_are_written_after_the_text_in_their_own_order(tokenizer):
    row = InfillTokens.of(tokenizer).build_row(
        ids_of(tokenizer, "[CLS]abcdef").numpy(), [Span(4, 6), Span(2, 3)], "short"
    )
    assert shown(scored_pieces(tokenizer, ScoredInputs.of([row]))) == (
        "[CLS]a[MASK]c[MASK]f[sop]<d><e><[eop]>[sop]<b><[eop]>"
    )


def cat(**fields):
    return {"text": "the cat"} | fields


FROM_0 = {"objective.answers_from": 0}  # which one row cannot show
QUESTION = {"context": "the cat", "choices": ["dog", "the barn"], "label": 1}
CHAT = [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "dog"}]
CLOZE = {"objective.pattern": "[PROMPT] {context} [MASK] near"}
# The recipe, the objective, two rows, more settings, and the first row as it is to be shown.
WORKED = {
    "causal": ("gpt", "causal", [cat()], {"data.packing": False}, f"{END}<the>< cat><{END}>"),
    "prompt": (
        *("gpt", "instruct", [{"prompt": "the cat", "completion": " near the"}], {}),
        f"the cat< near>< the><{END}>",
    ),
    "chat": (
        *("gpt", "instruct", [{"messages": CHAT}], {"data.seq_len": 64}),
        f"### User\ncat\n\n### Assistant\n<dog><{END}>",
    ),
    "pair": (
        *("bert", "classify", [{"premise": "cat", "hypothesis": h, "label": h} for h in ("dog", "wren")], {}),
        "[CLS] cat [SEP] dog [SEP]<=dog>",
    ),
    "number": (
        *("gpt", "classify", [cat(label=1234567.25), {"text": "dog", "label": 0.5}], {}),
        "the cat<=1234567.25>",
    ),
    "labels": (
        *("gpt", "classify", [cat(labels=["c", "a"]), {"text": "dog", "labels": ["b"]}], {}),
        "the cat<=a, c>",
    ),
    "choice": (
        *("bert", "choice", [QUESTION], FROM_0),
        "[CLS] the cat [SEP] dog [SEP]\n[CLS] the cat [SEP] the barn [SEP]<=the right choice>",
    ),
    "tag": (
        *("bert", "tag", [{"text": "near the cat", "spans": [[5, 12, "PET"]]}], {}),
        "[CLS]< near=O>< the=B-PET>< cat=I-PET> [SEP]",
    ),
    "cloze": (
        *("bert", "cloze", [QUESTION], CLOZE | FROM_0),
        "[CLS][PROMPT] the cat< [MASK]= the>< [MASK]= barn> near [SEP]",
    ),
    "cloze-glm": (
        *("glm", "cloze", [QUESTION], CLOZE | FROM_0),
        f"[CLS][PROMPT] the cat[MASK] near{END}[sop]< the>< barn>",
    ),
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n == "chat")) for n in WORKED])
def test_a_row_is_shown_as_worked_by_hand(name, tiny):
    """Each word is one token, since the tokenizer learns these rows by heart."""
    recipe, objective_name, rows, settings, expected = WORKED[name]
    own = {
        "data.train": write_rows("rows.jsonl", rows * 8),
        "data.valid": 0,
        "objective.name": objective_name,
    }
    if name.startswith("cloze") or name == "prompt":  # its words follow a space, or are in the pattern
        words = write_rows("words.jsonl", ["the cat near the barn the dog"] * 20)
        learned = unweighted(recipe, tiny | {"data.train": words, "data.valid": 0}).tokenizer
        for file, text in learned.files().items():
            write(f"tokenizer/{file}", text)
        own |= {"tokenizer.pretrained": "tokenizer", "tokenizer.vocab_size": None}
    objective = unweighted(recipe, tiny | own | settings)
    assert shown(objective.illustrate(objective.splits().sources[0][0], Stream(0)).pieces) == expected


def test_masks_hide_the_text_that_their_targets_restore(tiny):
    for recipe in ("bert", "electra", "supernet"):
        text = write_rows("rows.jsonl", ["the cat sees the dog near the barn"] * 8)
        own = {"data.train": text, "data.valid": 0, "data.packing": False, "objective.mask_probability": 0.5}
        objective = unweighted(recipe, tiny | own)
        pieces, _ = objective.illustrate(objective.splits().train[0], Stream(0))
        restored = "".join(target or text for text, target in pieces)
        assert restored == "[CLS] the cat sees the dog near the barn [SEP]"
        assert sum(target is not None for _, target in pieces) == 5
        assert any(text == " [MASK]" for text, _ in pieces)


def test_frames_are_told_as_they_were_altered(tiny, hums):
    del tiny["tokenizer.vocab_size"]
    settings = {"data.train": hums, "model.audio.bands": 12, "data.cache_features": False}
    objective = unweighted("tera", tiny | settings | {"objective.span_width": 2, "objective.band_width": 4})
    fates, example = set(), objective.splits().train[0]
    clean = objective.audio.read([example.clip_slice])[0]
    for seed in range(30):
        pieces, caption = objective.illustrate(example, Stream(seed))
        batch, expected, start = objective.collate([example], [Stream(seed)]), clean.copy(), 0
        marked, unknown = np.zeros(clean.shape, bool), np.zeros(len(clean), bool)
        for text, target in pieces:
            numbers = [int(number) for number in re.findall(r"\d+", text)]
            if "band" in text:
                cells = np.s_[:, numbers[0] - 1 : numbers[-1]]
            else:
                cells, start = np.s_[start : start + numbers[0]], start + numbers[0]
                fates.add(text[:-1].split()[-1] if target else "kept")
                unknown[cells] = "replaced" in text
            marked[cells] |= target is not None
            expected[cells] *= "zeroed" not in text
        assert start == batch.tokens
        assert np.array_equal(batch.inputs.tokens[~unknown], expected[~unknown])
        assert np.array_equal(batch.scored, marked[marked.any(axis=1)])
        assert f" {batch.counts['loss']} marked values" in caption
    assert fates == {"zeroed", "replaced", "kept"}
    objective.masker = SpectrogramMasker(objective.audio.features, 0, (1, 1), 0, 0)
    assert (
        shown(objective.illustrate(example, Stream(0)).pieces) == f"<[{len(clean)} frames]=the true frames>"
    )


def marks_counted(name, batch):
    """The marks that the batch's counts call for. One mark may stand for a whole row's states."""
    counts = batch.counts
    if name == "supernet-taught" or (name == "debias" and counts["attribute_loss"]):
        return 1
    if name.startswith(("dpo", "grpo")):  # one mark stands for a pair's chosen answer, or for a group
        return 1
    if name == "qa":  # the start and the end, which may be one token
        return len(set(batch.targets[0].tolist()))
    if name == "debias":
        return int(batch.pooling.count_nonzero())
    if "cloze_loss" in counts:
        return int(batch.candidates.lengths[0, batch.answers[0]])
    terms = ("loss", "masked_loss", "pair_loss", "generator_loss", "task_loss", "infilling_loss", "next_loss")
    return sum(counts.get(term, 0) for term in terms)


TEXT_CASES = [name for name in CASES if name not in ("tera", "mockingjay", "TwoNetworks", "transformers")]
TEXT_CASES.remove("transcribe-wav2vec2")  # whose loader reads its weights at once
COSTLY = (*SLOW, "lora", "debias", "distill_causal", "classify_audio")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in COSTLY)) for name in TEXT_CASES]
)
def test_the_marks_are_what_the_loss_counts(name, tiny):
    case = case_named(name, tiny)
    objective = unweighted(case.recipe, case.settings("run", {}))
    feed, compared = objective.splits().train, 0
    for position in range(0, 60, 3):
        example, stream = feed[position], Stream(position)
        pieces, caption = objective.illustrate(example, stream)
        assert caption.endswith(".")
        if shown(pieces).isascii() and "\\x" not in shown(pieces):  # else tokens may share a mark
            marks = sum(target is not None for _, target in pieces)
            assert marks == marks_counted(name, objective.collate([example], [stream])), shown(pieces)
            compared += 1
    assert compared > 3


@pytest.mark.slow
def test_debiasing_marks_a_stereotyped_word_and_holds_a_groups_sentence(tiny):
    case = case_named("debias", tiny)
    objective = unweighted(case.recipe, case.settings("run", {}))
    feed, groups = objective.splits().train, set()
    for example in (feed[position] for position in range(0, 48, 4)):
        pieces, _ = objective.illustrate(example, Stream(0))
        marked = [piece for piece in pieces if piece.target]
        groups.add(example.group)
        if example.group == 2:
            assert "".join(text for text, _ in marked).strip() in PLACES
        else:
            assert marked == pieces
            assert re.search(("cat|dog", "heron|wren")[example.group], pieces[0].text)
    assert groups == {0, 1, 2}


def test_an_electra_without_a_generator_shows_the_discriminators_row(tiny):
    text = write_rows("rows.jsonl", ["the cat sees the dog near the barn"] * 8)
    objective = unweighted(
        "electra",
        tiny
        | {
            "objective.uniform_generator": True,
            "objective.disallow_correct": True,
            "data.train": text,
            "data.valid": 0,
        },
    )
    example = objective.splits().train[0]
    counts, (pieces, _) = (
        objective.collate([example], [Stream(0)]).counts,
        objective.illustrate(example, Stream(0)),
    )
    targets = [target for _, target in pieces]
    assert (len(targets), targets.count("replaced")) == (
        counts["discriminator_loss"],
        counts["generator_loss"],
    )
