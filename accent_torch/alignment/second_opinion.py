"""The recogniser's word on transcripts that the aligner could not tell from wrong ones."""

from collections.abc import Sequence
from difflib import SequenceMatcher

from accent_torch.alignment.aligner import MISMATCH, Aligner
from accent_torch.alignment.recogniser import Transcriber
from accent_torch.errors import Failure, InputError
from accent_torch.extraction.workspace import Extracted, Workspace

_MOST_WORDS = 100  # on more, the aligner's own evidence is enough, and transcribing is slow
_MIN_AGREEMENT = 0.45  # unrelated sentences share about a quarter of their phones


def agreement(aligner: Aligner, given: str, heard: str) -> float:
    """The share of two texts' phones that they have in common and in order, so that a misheard word counts in part."""

    def spoken(text: str) -> Sequence[str]:
        variants = filter(None, map(aligner.pronunciations, aligner.dictionary.words(text)))
        return [phone for first, *_ in variants for phone in first]

    own = spoken(given)
    return SequenceMatcher(None, own, spoken(heard), autojunk=False).ratio() if own else 0


def confirmed(workspace: Workspace, aligner: Aligner, aligned: Extracted) -> set[int]:
    """The rows that the aligner refused, but in which the recogniser hears much the same as their English transcript.

    If the recogniser cannot be had, the aligner's judgement stands.
    """
    refused = [
        index
        for index, (row, result) in enumerate(aligned.outcomes())
        if isinstance(result, Failure) and result.reason == MISMATCH and not row.recognised
        if aligner.dictionary.english and 0 < len(aligner.dictionary.words(row.transcript)) <= _MOST_WORDS
    ]
    if not refused:
        return set()
    rows, transcriber = aligned.take(refused).rows, Transcriber(workspace.resources.recogniser).to(aligner.device)
    try:
        heard = workspace.extract(transcriber, rows, description="Checking transcripts")
    except InputError:
        return set()
    texts = {at: heard.store.read([key], "text")[0].tobytes().decode() for at, key in heard.keys().items()}
    return {
        refused[at] for at, text in texts.items() if agreement(aligner, rows[at].transcript, text) >= _MIN_AGREEMENT
    }
