"""Commands that need no trainer. Each module's `run` takes a parser and the options."""
