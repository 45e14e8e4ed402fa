"""Tokenizers that give the original's ids in transformers 4.57 and 5. Writing them needs no tokenizer library.

Start at `tokenizer_json.py`, which has the parts of the file that is written. `sentencepiece_json.py` and
`tiktoken_file.py` put those together. `sentencepiece_model.py` and `gpt2_files.py` only read, and `files.py` lists the
names that a tokenizer's files can have.
"""
