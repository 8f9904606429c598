"""Text, table, alignment, lexicon and landmark files, read and written."""
