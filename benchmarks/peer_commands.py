"""The scripts that a user would write instead of Etude's commands. Each imports only what it needs."""

import os
import shutil
from pathlib import Path

from benchmarks.job import EXPORT, TOKENS, VECTORS, Job

_ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
_MINILM_TOKENS = 256  # at which sentence-transformers truncates for this model


def generate(job: Job) -> None:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=job.dtype).to(job.device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model, padding_side="left")
    for _ in job.turns():
        chats, texts = job.column("messages"), []
        for start in range(0, len(chats), job.batch_size):
            given = tokenizer.apply_chat_template(
                chats[start : start + job.batch_size],
                add_generation_prompt=True,
                padding=True,
                return_tensors="pt",
            ).to(job.device)
            ids = model.generate(**given, max_new_tokens=job.max_new_tokens, do_sample=False)
            texts += tokenizer.batch_decode(
                ids[:, given.input_ids.size(1) :],
                skip_special_tokens=True,
                clean_up_tokenization_spaces=False,
            )
        job.write({"text": text} for text in texts)


def embed(job: Job) -> None:
    import numpy as np
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(job.model, device=job.device, model_kwargs={"dtype": job.dtype})
    for _ in job.turns():
        np.save(Path(job.out, VECTORS), model.encode(job.column("text"), batch_size=job.batch_size))


def write_onnx(model: Path, folder: Path, precision: str) -> None:
    """Write the published ONNX export of all-MiniLM-L6-v2, with onnxruntime's own fusions for BERT."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download
    from onnxruntime.transformers.optimizer import optimize_model

    published = shutil.copy(hf_hub_download(_ONNX_MODEL, "onnx/model.onnx"), folder)
    optimize_model(published, "bert").save_model_to_file(published)
    shutil.copy(model / "tokenizer.json", folder)


def embed_with_onnxruntime(job: Job) -> None:
    """Batches are sorted by length. The session applies every graph optimisation, as it does by default."""
    import numpy as np
    import onnxruntime
    import tokenizers

    session = onnxruntime.InferenceSession(Path(job.model, "model.onnx"))
    tokenizer = tokenizers.Tokenizer.from_file(str(Path(job.model, "tokenizer.json")))
    tokenizer.no_padding()
    tokenizer.enable_truncation(_MINILM_TOKENS)
    for _ in job.turns():
        rows, sums = tokenizer.encode_batch_fast(job.column("text")), []
        order = np.argsort([len(row) for row in rows])
        for start in range(0, len(rows), job.batch_size):
            batch = [rows[at] for at in order[start : start + job.batch_size]]
            for row in batch:
                row.pad(len(batch[-1]))
            ids, mask = np.array([row.ids for row in batch]), np.array([row.attention_mask for row in batch])
            (states,) = session.run(
                None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            )
            sums.append((mask[:, None].astype(np.float32) @ states)[:, 0])
        vectors = np.concatenate(sums)[order.argsort()]
        np.save(Path(job.out, VECTORS), vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def predict(job: Job) -> None:
    import transformers

    classify = transformers.pipeline("text-classification", job.model, dtype=job.dtype, device=job.device)
    for _ in job.turns():
        answers = classify(job.column("text"), batch_size=job.batch_size, truncation=True)
        job.write({"prediction": answer["label"]} for answer in answers)


def perplexity(job: Job) -> None:
    """Each document fits in the context, and is scored on its own, so that nothing is padded."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=job.dtype).to(job.device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    for _ in job.turns():
        nats = tokens = 0
        for text in job.column("text"):
            ids = tokenizer(tokenizer.bos_token + text, return_tensors="pt").input_ids.to(job.device)
            with torch.inference_mode():
                nats += model(ids, labels=ids, use_cache=False).loss.item() * (ids.size(1) - 1)
            tokens += ids.size(1) - 1
        job.write([{"loss": nats / tokens}])


def prepare(job: Job) -> None:
    import datasets
    import transformers

    for _ in job.turns():
        tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
        rows = datasets.Dataset.from_json(job.rows, cache_dir=job.out)
        rows.map(
            tokenizer,
            batched=True,
            input_columns="text",
            remove_columns="text",
            fn_kwargs={"return_attention_mask": False},
            cache_file_name=str(Path(job.out, TOKENS)),
        )


def export(job: Job) -> None:
    import transformers

    for _ in job.turns():
        if Path(job.model, "adapter_config.json").exists():
            import peft

            model = peft.AutoPeftModelForCausalLM.from_pretrained(
                job.model, dtype=job.dtype
            ).merge_and_unload()
        else:
            model = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=job.dtype)
        model.save_pretrained(Path(job.out, EXPORT))
        transformers.AutoTokenizer.from_pretrained(job.model).save_pretrained(Path(job.out, EXPORT))
        del model  # or the next turn's would be loaded beside it
