"""Questions, embeddings, text to text and transcripts, as the peers' own examples train them.

Rows are padded to the longest of their batch, which is faster than the fixed length of some examples.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers as hf

from benchmarks.rows import Row, read_rows
from benchmarks.trainer_side import TakingTurns, training_arguments
from benchmarks.turns import end_turn
from benchmarks.workloads import Workload

Arguments = dict[str, Any]


def qa(folder: str, rows: list[Row], arguments: Arguments) -> Any:
    tokenizer, examples = hf.AutoTokenizer.from_pretrained(folder), []
    for row in rows:
        options = {"truncation": "only_second", "max_length": 384, "stride": 128}
        windows = tokenizer(row["question"], row["context"], return_overflowing_tokens=True, **options)
        start, text = row["answers"]["answer_start"][0], row["answers"]["text"][0]
        for at, encoding in enumerate(windows.encodings):
            places = [encoding.char_to_token(each, 1) for each in (start, start + len(text) - 1)]
            first, last = (0, 0) if None in places else places
            inputs = {name: windows[name][at] for name in tokenizer.model_input_names}
            examples.append(inputs | {"start_positions": first, "end_positions": last})
    model = hf.AutoModelForQuestionAnswering.from_pretrained(folder)
    return hf.Trainer(
        model, hf.TrainingArguments(**arguments), train_dataset=examples, processing_class=tokenizer
    )


def embedder(folder: str, rows: list[Row], arguments: Arguments) -> Any:
    import datasets
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses

    model = st.SentenceTransformer(folder, device="cpu")
    loss = losses.CoSENTLoss if "score" in rows[0] else losses.MultipleNegativesRankingLoss
    options = st.SentenceTransformerTrainingArguments(**arguments)
    return st.SentenceTransformerTrainer(model, options, datasets.Dataset.from_list(rows), loss=loss(model))


def seq2seq(folder: str, rows: list[Row], arguments: Arguments) -> Any:
    tokenizer, model = (
        hf.AutoTokenizer.from_pretrained(folder),
        hf.AutoModelForSeq2SeqLM.from_pretrained(folder),
    )
    options = {"truncation": True, "max_length": 512}
    examples = [
        tokenizer(f"summarize: {row['dialogue']}", text_target=row["summary"], **options) for row in rows
    ]
    collator, own = hf.DataCollatorForSeq2Seq(tokenizer, model), hf.Seq2SeqTrainingArguments(**arguments)
    return hf.Seq2SeqTrainer(model, own, collator, examples, processing_class=tokenizer)


def transcribe(folder: str, rows: list[Row], arguments: Arguments) -> Any:
    import librosa

    processor, is_whisper = (
        hf.AutoProcessor.from_pretrained(folder),
        hf.AutoConfig.from_pretrained(folder).is_encoder_decoder,
    )
    if is_whisper:
        model = hf.WhisperForConditionalGeneration.from_pretrained(folder)
        processor.tokenizer.set_prefix_tokens(language="en", task="transcribe")
        model.generation_config.update(language="en", task="transcribe", forced_decoder_ids=None)
    else:
        model = hf.AutoModelForCTC.from_pretrained(folder, layerdrop=0.0, ctc_loss_reduction="mean")
        model.freeze_feature_encoder()
        model.base_model.masked_spec_embed.data.zero_()  # it is not saved, and so loads uninitialised
    hearing, name = processor.feature_extractor, processor.feature_extractor.model_input_names[0]
    examples = [
        {
            name: hearing(librosa.load(row["audio"], sr=16000)[0], sampling_rate=16000)[name][0],
            # The model puts Whisper's first token before the labels itself.
            "labels": processor.tokenizer(row["text"] if is_whisper else row["text"].upper()).input_ids[
                is_whisper:
            ],
        }
        for row in rows
    ]

    def collate(some: list[Row]) -> Any:
        labels = processor.tokenizer.pad(
            [{"input_ids": each["labels"]} for each in some], return_tensors="pt"
        )
        batch = hearing.pad([{name: each[name]} for each in some], return_tensors="pt")
        return batch | {"labels": labels.input_ids.masked_fill(labels.attention_mask == 0, -100)}

    return hf.Trainer(model, hf.TrainingArguments(**arguments), collate, examples, processing_class=processor)


TRAINERS: dict[str, Callable[[str, list[Row], Arguments], Any]] = {
    each.__name__: each for each in (qa, embedder, seq2seq, transcribe)
}


def main(workload: Workload, folder: str, rows: list[Row], steps: int, out: Path) -> None:
    trainer = TRAINERS[workload.recipe](folder, rows, training_arguments(workload, steps, out))
    trainer.add_callback(TakingTurns(workload.batch_size, end_turn))
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    workload_json, model, data, steps, out = sys.argv[1:]
    main(Workload(**json.loads(workload_json)), model, read_rows(Path(data)), int(steps), Path(out))
