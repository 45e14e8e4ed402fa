"""The steps from one value for each rank to one value for the model, which the schemes and the shims share.

Start at `ranked`, which keeps each rank's value with its file. `replicas` compares what every rank holds whole, and
`fsdp_shards` joins what FSDP cut.
"""
