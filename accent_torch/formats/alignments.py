"""Timed labels from TextGrid, MFA, TIMIT, CTM, HTK, MLF and ESPS/xlabel files, each read in its own units."""

import json
import math
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from accent_torch.errors import InputError
from accent_torch.formats.files import read_text
from accent_torch.formats.tables import read_table
from accent_torch.phonetics import phones

TIMIT_RATE = 16_000
_CHANNEL = ", channel "
_PHONE_TIER = re.compile(r"phon(e|es|eme|emes|etic|s)?\b|\bmau\b|\bseg(ment)?s?\b", re.IGNORECASE)


class Interval(NamedTuple):
    start: float
    end: float
    label: str


Lines = list[tuple[int, list[str]]]


def read_intervals(
    path: Path, tier: str = "", names: Sequence[str] = (), speaker: str = "", channel: int | None = None
) -> list[Interval]:
    """The labels of one tier or utterance, as written, with times in seconds. The format is told from the content."""
    return parts_of(path)[1][choose_part(path, tier, names, speaker, channel)]


def choose_part(path: Path, tier: str, names: Sequence[str], speaker: str, channel: int | None) -> str:
    """`tier` chooses a TextGrid's tier, or an utterance of a CTM or MLF file.

    Without it, the utterance is the one with the first of the `names`, and the tier is the one named for phones (and
    for the `speaker`, if there are several).
    """
    kind, parts = parts_of(path)
    if kind == "tier" and not tier:
        options = [name for name in parts if _PHONE_TIER.search(name.replace("_", " "))]
        own = [name for name in options if speaker and re.search(rf"\b{re.escape(speaker)}\b", name, re.IGNORECASE)]
        options = own or [name for name in options if any(label.strip() for *_, label in parts[name])] or options
    else:
        wanted = [part for name in ([tier] if tier else names) for part in (f"{name}{_CHANNEL}{channel}", name)]
        options = [name for name in wanted if name in parts][:1]
        if not options and any(f"{name}{_CHANNEL}{number}" in parts for name in wanted for number in (0, 1)):
            raise InputError(
                f'{path}: it has this recording\'s channels apart. Give one of them in a "channel" column.'
            )
    if not kind or (not (options or tier) and len(parts) == 1):
        options = list(parts)
    if len(options) != 1:
        problem = f'no {kind} is called "{tier}"' if tier else f"cannot tell which {kind} holds this row's phones"
        listed = ", ".join(f'"{name}"' for name in list(parts)[:20]) or "none with intervals"
        raise InputError(f'{path}: {problem}. It has: {listed}. Name one in a "tier" column or with --data.tier.')
    return options[0]


def has_one_choice(path: Path) -> bool:
    """Whether every row gets the same phones from it. False can also mean that this quick look cannot tell."""
    if path.suffix.lower() != ".textgrid":
        return not parts_of(path)[0]
    return _has_one_phone_tier(path, _stamp(path))


@lru_cache(maxsize=16)
def _has_one_phone_tier(path: Path, stamp: object) -> bool:
    names = re.findall(r'"IntervalTier"[^"]*"([^"]*)', read_text(path))
    return sum(bool(_PHONE_TIER.search(name.replace("_", " "))) for name in names) == 1


def parts_of(path: Path) -> tuple[str, dict[str, list[Interval]]]:
    """What the file's parts are ("tier", "utterance", or "" if it is all one), and each by its name."""
    return _parse(path, _stamp(path))


def _stamp(path: Path) -> object:
    return (status := path.stat()).st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=4)  # one file often serves many rows
def _parse(path: Path, stamp: object) -> tuple[str, dict[str, list[Interval]]]:
    text = read_text(path)
    if "ooTextFile" in text[:200]:
        return "tier", _textgrid(path, text)
    if re.match(r'\s*\{\s*"', text):
        return "tier", _mfa_json(path, text)
    if any({"begin", "end", "label"} <= {*re.split(r"\W+", line)} for line in text[:2000].lower().split("\n")):
        return "tier", _mfa_csv(path)
    lines = [(n, fields) for n, line in enumerate(text.split("\n"), 1) if (fields := line.replace("\x1a", "").split())]
    if not lines:
        raise InputError(f"{path}: the file is empty.")
    if lines[0][1] == ["#!MLF!#"]:
        return "utterance", _mlf(path, lines[1:])
    header = next((index for index, (_, fields) in enumerate(lines[:100]) if fields == ["#"]), None)
    lines = [line for line in lines[0 if header is None else header + 1 :] if not line[1][0].startswith((";;", "#"))]
    if path.suffix.lower() == ".ctm":
        return "utterance", _ctm(path, lines)
    if path.suffix.lower() in (".phn", ".wrd"):
        return "", {"": _start_end(path, lines, TIMIT_RATE)}
    if header is not None:
        ends = _each(path, lines, "end time, colour, label", lambda f: (0, _number(f[0]), " ".join(f[2:])))
        return "", {"": [now._replace(start=ends[index - 1].end if index else 0) for index, now in enumerate(ends)]}
    # HTK counts in whole units of 100 ns. Label files with decimal points (Audacity's, WaveSurfer's) are in seconds.
    in_seconds = any(re.search("[.,]", "".join(fields[:2])) for _, fields in lines)
    return "", {"": _start_end(path, lines, 1 if in_seconds else 1e7)}


def _number(field: str) -> float:
    if not math.isfinite(number := float(field.replace(",", "."))):
        raise ValueError(field)
    return number


def _each(
    path: Path, lines: Lines, shape: str, parse: Callable[[list[str]], tuple[float, float, str]]
) -> list[Interval]:
    intervals = []
    for number, fields in lines:
        try:
            intervals.append(Interval(*parse(fields)))
        except (ValueError, IndexError):
            found = " ".join(fields)[:40]
            raise InputError(f'{path}, line {number}: "{found}" has no times; expected {shape}.') from None
        if not 0 <= intervals[-1].start <= intervals[-1].end < math.inf:
            raise InputError(f"{path}, line {number}: the times are negative or run backwards.")
    return intervals


def _start_end(path: Path, lines: Lines, rate: float) -> list[Interval]:
    return _each(
        path, lines, "start, end, label", lambda f: (_number(f[0]) / rate, _number(f[1]) / rate, "".join(f[2:3]))
    )


def _ctm(path: Path, lines: Lines) -> dict[str, list[Interval]]:
    shape = "recording, channel, start, duration, label"
    intervals = _each(path, lines, shape, lambda f: (_number(f[2]), _number(f[2]) + _number(f[3]), f[4]))
    recordings: dict[str, dict[str, list[Interval]]] = {}
    for (_, fields), interval in zip(lines, intervals, strict=True):
        recordings.setdefault(fields[0], {}).setdefault(fields[1].upper(), []).append(interval)
    utterances = {}
    for name, channels in recordings.items():
        for channel, own in channels.items():  # A and B, or else numbers, which count from 1 unless there is a 0
            number = int(channel[:9]) - ("0" not in channels) if channel.isdecimal() else ord(channel[0]) - ord("A")
            utterances[name if len(channels) == 1 else f"{name}{_CHANNEL}{number}"] = own
    return utterances


def _mfa_json(path: Path, text: str) -> dict[str, list[Interval]]:
    try:
        tiers = {
            name: tier["entries"] for name, tier in json.loads(text)["tiers"].items() if tier.get("type") != "point"
        }
        return {
            name: [Interval(_number(str(a)), _number(str(b)), str(label)) for a, b, label in own]
            for name, own in tiers.items()
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(
            f'{path}: not the JSON of the Montreal Forced Aligner, whose "tiers" have "entries".'
        ) from None


def _mfa_csv(path: Path) -> dict[str, list[Interval]]:
    tiers: dict[str, Lines] = {}
    for line, cells in read_table(path, "begin", ("begin", "end", "label", "type", "speaker")):
        name = " - ".join(filter(None, [cells.get("speaker"), cells.get("type", "phones")]))
        tiers.setdefault(name, []).append((line, [cells.get(column, "") for column in ("begin", "end", "label")]))
    return {name: _start_end(path, lines, 1) for name, lines in tiers.items()}


def _mlf(path: Path, lines: Lines) -> dict[str, list[Interval]]:
    utterances: dict[str, Lines] = {}
    current: Lines | None = None
    for number, fields in lines:
        if current is None:
            current = utterances[PurePosixPath(" ".join(fields).strip('"').replace("\\", "/")).stem] = []
        elif fields == ["."]:
            current = None
        else:
            current.append((number, fields))
    return {name: _start_end(path, part, 1e7) for name, part in utterances.items()}


def _textgrid(path: Path, text: str) -> dict[str, list[Interval]]:
    """Praat reads both its long and its short form as a stream of strings and free-standing numbers."""
    tokens = re.finditer(
        r'(?=["!\d.+-])(?:"((?:[^"]++|"")*+)"|(?<![^\s=])([-+]?\.?\d[\d.,eE+-]*+)(?!\S)|![^\n]*)', text
    )
    stream = (token for token in tokens if token.lastindex)
    position = 0

    def take(group: int) -> str:
        nonlocal position
        token = next(stream)
        position = token.start()
        if token[group] is None:
            raise ValueError
        return token[group].replace('""', '"')

    tiers: dict[str, list[Interval]] = {}
    try:
        _, _, _, _, count = take(1), take(1), take(2), take(2), int(take(2))
        for number in range(1, count + 1):
            kind, name, _, _, size = take(1), take(1).strip(), take(2), take(2), int(take(2))
            if kind == "IntervalTier":
                intervals = [Interval(_number(take(2)), _number(take(2)), take(1)) for _ in range(size)]
                tiers[f"{name} ({number})" if name in tiers else name] = intervals
            else:
                for _ in range(size):
                    take(2), take(1)
    except (StopIteration, ValueError):
        line = text.count("\n", 0, position) + 1
        raise InputError(f"{path}, line {line}: the TextGrid is cut short or damaged here.") from None
    return tiers


def phones_of(path: Path, name: str, scale: float = 1) -> list[Interval]:
    """One tier or utterance as `as_phones` gives it, with its times scaled. The spans of a recording share the list."""
    return _phones_of(path, name, scale, _stamp(path))


@lru_cache(maxsize=16)
def _phones_of(path: Path, name: str, scale: float, stamp: object) -> list[Interval]:
    intervals = parts_of(path)[1][name]
    return as_phones(path, intervals if scale == 1 else [Interval(a * scale, b * scale, c) for a, b, c in intervals])


def as_phones(path: Path, intervals: Sequence[Interval]) -> list[Interval]:
    """Normalise the labels, join TIMIT's closures to their releases, and turn gaps into pauses."""
    intervals = sorted(interval for interval in intervals if interval.end > interval.start)
    symbols = phones.normalise([interval.label for interval in intervals])
    unknown = [i.label for i, symbol in zip(intervals, symbols, strict=True) if symbol == phones.UNKNOWN]
    spoken = [symbol for symbol in symbols if symbol != phones.PAUSE]
    if len(spoken) > 4 and set(spoken) == {"x"}:  # the usual placeholder, though also a phone
        unknown = spoken
    if 2 * len(unknown) > len(spoken):
        examples = ", ".join(f'"{label[:20]}"' for label in list(dict.fromkeys(unknown))[:3])
        raise InputError(f"{path}: labels such as {examples} are not ARPAbet, TIMIT, IPA or SAMPA phones.")
    result: list[Interval] = []
    for (start, end, _), symbol in zip(intervals, symbols, strict=True):
        if result and start < result[-1].end - 0.011:  # rounded times may overlap by a frame
            raise InputError(f"{path}: two segments overlap at {start:.3f} s.")
        if result and start > result[-1].end + 0.011:
            result.append(Interval(result[-1].end, start, phones.PAUSE))
        if result and symbol in phones.CLOSURES.get(result[-1].label, ()):
            start = result.pop().start
        result.append(Interval(start, end, symbol))
    return [i._replace(label=phones.CLOSURES[i.label][0]) if i.label in phones.CLOSURES else i for i in result]
