"""From files to a `Checkpoint`. Start at `reader`, which takes these steps in turn:

    named       what the user named, with its store
    survey/     which files are one checkpoint, from their names and neighbours. The result is a `save.Save`.
    opening     opens those files, and chooses the keys of the weights, the metadata and the optimizer
    assembly    joins the ranks of one tensor-parallel part, with a scheme from schemes/
    parts       merges the parts
    wholeness   refuses a model that lacks something

saved/ says what one opened file holds. The other modules each serve one option or one step of `assembly`.

For example, `shard1.pt` of FSDP becomes a file of a `Save`, and then an `Envelope` with lazy tensors.
`schemes.fsdp.weights` has `combining.fsdp_shards` chain the ranks' flat tensors, and cut a span for each parameter.
No byte of a tensor is read before an output asks for it.
"""
