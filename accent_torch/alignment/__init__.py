"""Phones for recordings that have none: the recogniser and the aligner."""
