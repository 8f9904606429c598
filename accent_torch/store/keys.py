"""An entry's key: CONTENT.SOURCE, with a suffix for a lower precision. Keys from before version 0.3 are CONTENT alone.

The source is the signal that the row names. The content is that and all else that the front end read for it.
"""

from collections.abc import Sequence

from accent_torch.store.shards import digest_of

PRECISION_SUFFIXES = {"torch.float32": "", "torch.bfloat16": "-bf16", "torch.float16": "-f16", "torch.int8": "-int8"}


def entry_key(file_digest: str, row_signal: Sequence[object], inputs: object) -> str:
    """`row_signal` is the span and, if the row chooses any, the track and the channel."""
    content, source = (digest_of([file_digest, *row_signal, own]) for own in (inputs, None))
    return f"{content}.{source[:8]}"


def go_together(first: str, second: str) -> bool:
    """Whether two entries describe one thing: they read the same, or one of them read nothing but the signal."""
    (one, _, one_source), (other, _, other_source) = (key.partition("-")[0].partition(".") for key in (first, second))
    return one == other or one[:8] == other_source or other[:8] == one_source
