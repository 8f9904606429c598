"""The listening test: building it, and reading the answers."""
