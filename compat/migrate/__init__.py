"""The command line: `python -m compat.migrate`.

Start at `cli`. `arguments` has the parser, and `text` prints the reports of `compat.checkpoint.commands`. The commands
`imports`, `audit` and `prove` have a package each, and the first two share `scan`.
"""
