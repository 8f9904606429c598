"""Phone sets, their attributes, and lexicons. Decoder processes import from here, so this file imports nothing."""
