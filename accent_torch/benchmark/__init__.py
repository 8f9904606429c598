"""Timing of each stage and each whole recipe."""
