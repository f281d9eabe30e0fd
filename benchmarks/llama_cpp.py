"""Generation by llama.cpp: a GGUF of the same weights, in `llama-server` with a slot for each chat."""

import http.client
import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.job import Job
from benchmarks.rows import Row

_HOST, _GGUF = "127.0.0.1", "model.gguf"
_SLOT_TOKENS = 256  # enough for the longest prompt and its answer


def write_gguf(model: Path, folder: Path, precision: str) -> None:
    """Convert SmolLM2, which is a Llama with plain rotary positions."""
    import gguf
    from safetensors.torch import load_file

    config, tokenizer = (
        json.loads((model / f"{name}.json").read_bytes()) for name in ("config", "tokenizer")
    )
    writer = gguf.GGUFWriter(folder / _GGUF, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    vocab, added = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocab, key=vocab.get))
    writer.add_token_types(
        [gguf.TokenType["CONTROL" if id_ in added else "NORMAL"] for id_ in range(len(vocab))]
    )
    gguf.SpecialVocab(model, load_merges=True).add_to_gguf(writer, quiet=True)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in load_file(model / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # it rotates adjacent features, and not a head's two halves
            tensor = tensor.unflatten(0, (-1, 2, half_head)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType["BF16" if precision == "bf16" and tensor.ndim == 2 else "F32"]
        values = gguf.quantize(tensor.float().numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def generate(job: Job) -> None:
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    options = {
        "--model": Path(job.model, _GGUF),
        "--host": _HOST,
        "--port": port,
        "--parallel": job.batch_size,
        "--ctx-size": job.batch_size * _SLOT_TOKENS,
        "--threads": os.environ.get("OMP_NUM_THREADS", -1),
        "--gpu-layers": 0,
    }
    # One key-value cache for all the slots is faster on a CPU than one for each.
    command = [
        job.llama_server,
        "--offline",
        "--kv-unified",
        *(str(word) for pair in options.items() for word in pair),
    ]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr) as server:
        try:
            _wait_until_ready(server, port)
            for _ in job.turns():
                with ThreadPoolExecutor(job.batch_size) as pool:
                    job.write(pool.map(partial(_answer, port, job.max_new_tokens), job.column("messages")))
        finally:
            server.kill()


def _wait_until_ready(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        with suppress(ConnectionError):
            if _request(port, "/health").get("status") == "ok":
                return
        time.sleep(0.02)
    sys.exit("llama-server did not start")


def _answer(port: int, max_new_tokens: int, messages: list[Row]) -> Row:
    asked = {"messages": messages, "max_tokens": max_new_tokens, "temperature": 0}
    return {"text": _request(port, "/v1/chat/completions", asked)["choices"][0]["message"]["content"]}


def _request(port: int, path: str, body: Row | None = None) -> Any:
    with closing(http.client.HTTPConnection(_HOST, port)) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        return json.load(connection.getresponse())
