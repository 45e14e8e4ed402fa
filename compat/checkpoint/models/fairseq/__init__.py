"""fairseq's transformers, in one module for each family: `bart`, `fsmt`, `m2m`, `roberta` and `xglm`.

Start at `xglm.py`, and then read `transformer.py`, which has what the families share. `classifier.py` and `experts.py`
are parts of some. `tokenizer.py` finds the files from which `dictionary.py` and `subwords.py` make the tokenizer.
The saved settings are read by `../fairseq_settings.py`, which OPT uses too.
"""
