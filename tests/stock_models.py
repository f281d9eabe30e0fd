"""Tiny encoder-decoders and speech models of `transformers`, with the files that published ones have."""

import io
import json
import string
import warnings
from pathlib import Path

import sentencepiece
import torch
import transformers as hf

import bases
import support

_STACKS = {
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_ffn_dim": 40,
    "decoder_ffn_dim": 40,
}
_STACKS |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 40, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
_CONVOLUTIONS = {"conv_dim": (8, 8, 8), "conv_kernel": (10, 8, 8), "conv_stride": (5, 8, 8)}
_CONVOLUTIONS |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase]
LANGUAGES = ("en", "de", "fr")


def _pieces(texts):
    model = io.BytesIO()
    options = {"vocab_size": 60, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts), model_writer=model, **options)
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return model.getvalue(), [
        (processor.id_to_piece(at), processor.get_score(at)) for at in range(3, len(processor))
    ]


def _t5(kind, folder, **options):
    vocabulary = [
        ("<pad>", 0.0),
        ("</s>", 0.0),
        ("<unk>", 0.0),
        *_pieces([*support.stories(40), "and it:"])[1],
    ]
    return kind(kind.config_class(vocab_size=64, **_T5, **options)), hf.T5Tokenizer(
        vocab=vocabulary, extra_ids=0
    )


def t5(folder):
    listed = {"summarization": {"prefix": "the otter: "}}
    return _t5(hf.T5ForConditionalGeneration, folder, task_specific_params=listed)


def mt5(folder):
    """Its output layer is its own, and its states are not scaled, as in T5 1.1 and Flan-T5."""
    model, tokenizer = _t5(hf.MT5ForConditionalGeneration, folder)
    model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.lm_head.weight))
    return model, tokenizer


def flan(folder):
    options = {"tie_word_embeddings": False, "feed_forward_proj": "gated-gelu"}
    model, tokenizer = _t5(hf.T5ForConditionalGeneration, folder, **options)
    model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.lm_head.weight))
    return model, tokenizer


def bart(folder):
    model = hf.BartForConditionalGeneration(
        hf.BartConfig(vocab_size=300, max_position_embeddings=64, **_STACKS)
    )
    model.generation_config.update(forced_bos_token_id=0, min_length=12, max_length=20, num_beams=3)
    return model, bases.byte_level(hf.RobertaTokenizer)


def marian(folder):
    """Its two sides are cut differently, and its logits have a bias."""
    sides = {"source": [*support.stories(40), "and it"], "target": [*support.stories(9, seed=1), "café"]}
    names = ["</s>", "<unk>", ">>de<<"]
    for side, texts in sides.items():
        proto, pieces = _pieces(texts)
        support.write(folder / f"{side}.spm", proto)
        names += [piece for piece, _ in pieces]
    vocabulary = {name: at for at, name in enumerate(dict.fromkeys([*names, "<pad>"]))}
    files = (
        folder / "source.spm",
        folder / "target.spm",
        support.write(folder / "vocab.json", json.dumps(vocabulary)),
    )
    with warnings.catch_warnings(action="ignore"):
        tokenizer = hf.MarianTokenizer(*map(str, files))
    pad = vocabulary["<pad>"]
    ids = {"pad_token_id": pad, "decoder_start_token_id": pad, "eos_token_id": 0, "vocab_size": pad + 1}
    model = hf.MarianMTModel(
        hf.MarianConfig(max_position_embeddings=64, scale_embedding=True, **_STACKS, **ids)
    )
    model.final_logits_bias.normal_(generator=torch.Generator().manual_seed(0))
    model.generation_config.update(bad_words_ids=[[pad]], max_length=16)
    return model, tokenizer


def _ctc(kind, folder, **options):
    vocabulary = support.write(
        folder / "vocab.json", json.dumps({name: at for at, name in enumerate(LETTERS)})
    )
    hearing = hf.Wav2Vec2FeatureExtractor(do_normalize=not options)
    processor = hf.Wav2Vec2Processor(hearing, hf.Wav2Vec2CTCTokenizer(str(vocabulary)))
    return kind(
        kind.config_class(vocab_size=len(LETTERS), **bases.SMALL, **_CONVOLUTIONS, **options)
    ), processor


def wav2vec2(folder):
    return _ctc(hf.Wav2Vec2ForCTC, folder)


def hubert(folder):
    return _ctc(hf.HubertForCTC, folder, feat_extract_norm="layer", do_stable_layer_norm=True)


def wav2vec2_pretrained(folder):
    config = hf.Wav2Vec2Config(**bases.SMALL, **_CONVOLUTIONS, num_codevectors_per_group=4)
    return hf.Wav2Vec2ForPreTraining(config), hf.Wav2Vec2FeatureExtractor()


def whisper(folder):
    """It hears half a second at a time."""
    pipeline = json.loads(bases.byte_level().backend_tokenizer.to_str())["model"]
    tokenizer = hf.WhisperTokenizer(vocab=pipeline["vocab"], merges=list(map(tuple, pipeline["merges"])))
    names = ["startoftranscript", *LANGUAGES, "translate", "transcribe", "startofprev", "notimestamps"]
    tokenizer.add_tokens([f"<|{name}|>" for name in names], special_tokens=True)
    ids = {name: tokenizer.convert_tokens_to_ids(f"<|{name}|>") for name in names}
    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.eos_token_id)
    ends["decoder_start_token_id"] = ids["startoftranscript"]
    sizes = {"vocab_size": len(tokenizer), "max_source_positions": 25, "max_target_positions": 16}
    model = hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(begin_suppress_tokens=None, **_STACKS, **ends, **sizes)
    )
    model.generation_config = hf.GenerationConfig(
        **ends,
        max_length=16,
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": ids[code] for code in LANGUAGES},
        task_to_id={task: ids[task] for task in ("transcribe", "translate")},
        no_timestamps_token_id=ids["notimestamps"],
        suppress_tokens=list(ids.values()),
    )
    return model, hf.WhisperProcessor(hf.WhisperFeatureExtractor(), tokenizer)


def saved(name, folder="start"):
    """Return the model and its tokenizer or processor, which it has also written to the folder."""
    model, processor = globals()[name](Path(folder))
    fixed = {
        key: each.clone() for key, each in model.named_parameters() if name == "marian" and "positions" in key
    }
    support.randomise(model).load_state_dict(fixed, strict=False)  # Marian's sinusoids are not saved
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model.eval(), processor


def folder_of(name):
    folder = Path(f"stock-{name}").absolute()
    if not folder.exists():
        saved(name, folder)
    return folder
