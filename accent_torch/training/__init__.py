"""The Lightning layer: modules, data module, trainer and command line."""
