"""The files that `align` writes: a TextGrid for each recording, and a table of how each one went."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from accent_torch.alignment.aligner import Aligner
from accent_torch.data.manifest import Row
from accent_torch.errors import Failure
from accent_torch.extraction.workspace import Extracted
from accent_torch.formats.alignments import Interval
from accent_torch.formats.files import write_csv
from accent_torch.formats.textgrids import write_textgrid
from accent_torch.phonetics import phones
from accent_torch.phonetics.lexicon import Lexicon
from accent_torch.store.shards import Arrays

TABLE = "alignments.csv"


def textgrid_names(rows: Sequence[Row]) -> list[str]:
    """A relative path of its own for each id, which cannot lead out of the output folder."""
    names, taken = [], Counter[str]()
    for row in rows:
        parts = [re.sub(r'[\x00-\x1f<>:"|?*]', "_", part) for part in re.split(r"[/\\]", row.id) if part.strip(". ")]
        name = stem = "/".join(part.encode(errors="replace")[:200].decode(errors="ignore") for part in parts) or "_"
        while taken[name.casefold()]:
            taken[stem.casefold()] += 1
            name = f"{stem}_{taken[stem.casefold()]}"
        taken[name.casefold()] += 1
        names.append(f"{name}.TextGrid")
    return names


def aligned_tiers(found: Arrays, words: Sequence[str]) -> dict[str, list[Interval]]:
    tiers: dict[str, list[Interval]] = {"words": [], "phones": []}
    columns = (found[name].tolist() for name in ("phone", "word", "opens_word"))
    for (start, end), code, word, opens in zip(found["time"].round(4).tolist(), *columns, strict=True):
        if symbol := phones.decode(code):
            tiers["phones"].append(Interval(start, end, "spn" if symbol == phones.UNKNOWN else symbol))
            start = start if opens or not tiers["words"] else tiers["words"].pop().start
            tiers["words"].append(Interval(start, end, words[word] if word >= 0 else "<unk>"))
    return tiers


def write_alignments(folder: Path, aligned: Extracted, names: Sequence[str], lexicon: Lexicon) -> None:
    table: list[list[object]] = []
    for (row, result), name in zip(aligned.outcomes(), names, strict=True):
        words = lexicon.words(row.transcript)
        unknown = " ".join(dict.fromkeys(word for word in words if not lexicon.pronunciations(word)))
        if isinstance(result, Failure):
            table.append([row.id, row.path, str(result), None, None, unknown, row.transcript])
            continue
        found = aligned.store.entry(result)
        write_textgrid(folder / name, aligned_tiers(found, words), round(float(found["time"][-1, 1]), 4))
        table.append([row.id, row.path, "ok", round(float(found["quality"][0]), 3), name, unknown, row.transcript])
    write_csv(folder / TABLE, ["id", "path", "status", "quality", "textgrid", "unknown_words", "transcript"], table)


def unknown_words(rows: Sequence[Row], aligner: Aligner) -> list[str]:
    """The transcripts' words that the lexicon lacks, guessed or not, commonest first."""
    transcripts = Counter(row.transcript for row in rows if row.transcript and not row.alignment)
    if not (transcripts and aligner.fitted):
        return []
    counts, lexicon = Counter[str](), aligner.dictionary
    for transcript, times in transcripts.items():
        counts.update(dict.fromkeys((w for w in lexicon.words(transcript) if not lexicon.pronunciations(w)), times))
    return [word for word, _ in counts.most_common()]
