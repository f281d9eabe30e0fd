"""Reading and writing models and tokenizers in Hugging Face's formats."""
