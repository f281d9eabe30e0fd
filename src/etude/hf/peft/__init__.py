"""LoRA adapters in the format of `peft`: which layers they target, and reading and writing their folders."""
