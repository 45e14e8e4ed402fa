"""Fill a running model and its optimizer from a `Checkpoint`. Start at `loading.py`.

`opening.py` reads the source. `weight_loading.py` and `optimizer_loading.py` pair it with the model, note in a `Fit`
what does not match, and then copy this rank's pieces. `storage_reader.py` is the other way in, for `dcp.load`.
"""
