"""One side of the generation benchmark. A turn goes from the prompts to their texts, in fp32."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.generation import NEW_TOKENS, PROMPTS
from benchmarks.turns import end_turn

Generate = Callable[[list[str]], tuple[list[str], int]]


def with_etude(name: str) -> Generate:
    import etude

    model = etude.load(name, device="cpu", quiet=True)
    return lambda prompts: (model.generate(prompts, max_new_tokens=NEW_TOKENS, temperature=0), 0)


def with_transformers(name: str) -> Generate:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token

    def generate(prompts: list[str]) -> tuple[list[str], int]:
        given = tokenizer(prompts, padding=True, return_tensors="pt")
        new = model.generate(**given, max_new_tokens=NEW_TOKENS, do_sample=False)[
            :, given.input_ids.size(1) :
        ]
        texts = tokenizer.batch_decode(new, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return texts, int((new != tokenizer.eos_token_id).sum())

    return generate


def main(side: str, name: str, batch_size: int, turns: int, out: Path) -> None:
    generate = (with_etude if side == "etude" else with_transformers)(name)
    end_turn(0)
    for _ in range(turns):
        texts, tokens = generate(PROMPTS[:batch_size])
        end_turn(tokens)
    out.write_text(json.dumps(texts), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]), Path(sys.argv[5]))
