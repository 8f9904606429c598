"""`accent-torch validate`: `test`, on another split."""

from functools import partial

from accent_torch.cli import test

add_options, run = partial(test.add_options, listeners=False), partial(test.run, split="validation")
