"""The work of the commands, for the command line and for Python alike.

Start at `conversion`. `description` is `inspect`, `verification` is `verify`, and `finding` is `find`. `whole_runs`
does `--all`, with `run_outputs` and `run_reports`. `reports` has what the commands return.
"""
