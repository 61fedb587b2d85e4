"""One module per command, with `add_arguments(parser)` and `run(args) -> exit code`.

A module's docstring is its help text. Heavy imports belong inside `run`, so that `--help` is instant.
"""
