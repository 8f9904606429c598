"""Pronunciation dictionaries."""

import re
from pathlib import Path

from accent_torch.errors import InputError
from accent_torch.formats.files import read_text
from accent_torch.phonetics import phones
from accent_torch.phonetics.lexicon import plain_spelling


def read_lexicon(path: Path) -> str:
    """A user's lexicon as lines of a word and its normalised phones.

    Each line of the file has a word, any probabilities, and its phones, as in CMUdict, Kaldi and MFA dictionaries.
    """
    entries = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if (fields := line.partition(" #")[0].split()) and not fields[0].startswith((";;;", "#")):
            symbols = [field for field in fields[1:] if not re.fullmatch(r"\d+\.\d+(e-?\d+)?|\[.*\]", field)]
            if not symbols:
                raise InputError(f'{path}, line {number}: "{fields[0]}" has no phones. Put them after it, with spaces.')
            entries.append((number, re.sub(r"\(\d+\)$", "", plain_spelling(fields[0])), symbols))
    if not entries:
        raise InputError(f"{path}: the lexicon is empty.")
    spelling = iter(phones.normalise([symbol for _, _, symbols in entries for symbol in symbols]))
    lines = []
    for number, word, symbols in entries:
        spelt = [next(spelling) for _ in symbols]
        if phones.UNKNOWN in spelt and (symbol := symbols[spelt.index(phones.UNKNOWN)]).lower() != "spn":
            raise InputError(f'{path}, line {number}: "{symbol}" is not an ARPAbet, IPA or SAMPA phone.')
        if any(spelt) and phones.UNKNOWN not in spelt:
            lines.append(" ".join([word, *filter(None, spelt)]))
    return "\n".join(lines)
