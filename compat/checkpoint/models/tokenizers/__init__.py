"""Tokenizers that give the original's ids in transformers 4.57 and 5. Writing them needs no tokenizer library."""
