"""Containers, audio, video, and the processes that decode them, which start without torch."""
