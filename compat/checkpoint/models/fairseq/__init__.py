"""fairseq's transformers, one module for each family of transformers. `transformer.py` has what they share."""
