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
    A pronunciation with a phone that is not known is left out, so that its word is listed as unknown.
    """
    entries, text = [], read_text(path)
    # In SAMPA 1 is a phone, so it is a probability only among others, or with a tab on either side.
    weighted = re.search(r"^\S+[ \t]+\d+\.\d", text, re.MULTILINE) or not re.search(
        r"^\w\S*[ \t]+[^01\s]", text, re.MULTILINE
    )
    for number, line in enumerate(text.split("\n"), 1):
        if (fields := line.partition(" #")[0].split()) and not fields[0].startswith((";;;", "#")):
            numbers = r"\d+([.,]\d+)?(e-?\d+)?" if weighted or re.match(r"\S+\t\d+\t", line) else r"\d+\.\d+(e-?\d+)?"
            given = [field for field in fields[1:] if not re.fullmatch(r"\[.*\]", field)]
            leading = next((at for at, field in enumerate(given) if not re.fullmatch(numbers, field)), len(given))
            if not (symbols := given[leading:]):
                raise InputError(f'{path}, line {number}: "{fields[0]}" has no phones. Put them after it, with spaces.')
            entries.append((number, re.sub(r"\(\d+\)$", "", plain_spelling(fields[0])), symbols))
    if not entries:
        raise InputError(f"{path}: the lexicon is empty.")
    spelling = iter(phones.normalise([symbol for _, _, symbols in entries for symbol in symbols]))
    lines, problems = [], []
    for number, word, symbols in entries:
        spelt = [next(spelling) for _ in symbols]
        if phones.UNKNOWN in spelt and (symbol := symbols[spelt.index(phones.UNKNOWN)]).lower() != "spn":
            problems.append(f'{path}, line {number}: "{symbol}" is not an ARPAbet, IPA or SAMPA phone.')
        if word and any(spelt) and phones.UNKNOWN not in spelt:
            lines.append(" ".join([word, *filter(None, spelt)]))
    # ARPAbet is a closed set, so there it is a slip. A language may have IPA phones that are not known here.
    if problems and (len(problems) > len(lines) or phones.phone_set(lines[0].split()[-1]) == "ARPAbet"):
        raise InputError(problems[0])
    return "\n".join(lines)
