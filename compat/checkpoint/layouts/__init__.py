"""The rules of fairscale's formats, shared by the converter and the shims. Nothing here reads a tensor's values.

Each module stands alone: `fsdp` and `gathered` for FSDP, `oss`, `experts`, and `splits` for tensor parallelism. `names`
and `optimizer` have what those share, and `algorithms` knows torch's optimizers. Start at `fsdp`.
"""
