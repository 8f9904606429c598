"""Manifests, media, alignments, landmarks and the feature store.

Decoder processes import from here, so this file imports nothing: they start without torch.
"""
