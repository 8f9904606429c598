"""Manifests, corpus importers, splits and the corpus check."""
