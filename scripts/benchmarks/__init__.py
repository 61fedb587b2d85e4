"""A section is one file in `sections` with `run(bench)`. With `OPT_IN = True` it runs only when named."""
