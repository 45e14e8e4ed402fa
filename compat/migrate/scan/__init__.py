"""The one scan of a code base, for the import rewriter and for `audit`. It never imports torch or the user's code.

Start at `code_base.py`. It finds the files, parses the Python ones, and lists each place that names fairscale or the
shims as a `Mention`. What to do about a mention is for the two commands to say.
"""
