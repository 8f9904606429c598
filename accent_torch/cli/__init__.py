"""The `accent-torch` command: one parser, and a module for each command.

A command's module has `add_options(parser)` and `run(given)`. If it is `run(given, job)`, the command also takes a
recipe and the trainer's and the data's options. `expand(options)` may put settings before the user's.
"""
