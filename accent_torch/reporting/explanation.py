"""A page for each recording that shows what decided it, and for sound a TextGrid."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import torch

from accent_torch.alignment.outputs import textgrid_names
from accent_torch.data.manifest import Row
from accent_torch.extraction.workspace import Extracted, Workspace
from accent_torch.formats.outputs import Outputs
from accent_torch.formats.textgrids import write_textgrid
from accent_torch.frontends import MouthFeatures
from accent_torch.media.cues import span_seconds
from accent_torch.model.base import Model
from accent_torch.model.predictions import Prediction
from accent_torch.reporting.lips import explain_lips
from accent_torch.reporting.page import Block, Notice, Section, Share, Table, percent, write_page
from accent_torch.reporting.speech import Tiers, explain_speech
from accent_torch.store.shards import digest_of

_SUFFIX = ".explanation"


def claim_pages(rows: Sequence[Row], outputs: Outputs) -> list[str]:
    """The suffix keeps a TextGrid from replacing an alignment, and a number one recording's page from another's."""
    pages: list[str] = []
    for row, name in zip(rows, textgrid_names(rows), strict=True):
        media = [str(row.source), row.id] if row.source else str(row.locate(row.path).resolve())
        source = digest_of([media, row.start, row.end, row.track, row.channel])
        stems = (
            name.removesuffix(".TextGrid") + f"_{number}" * (number > 1) + _SUFFIX for number in itertools.count(1)
        )
        stem = next(
            own
            for own in stems
            if (page := f"{own}.html") not in pages
            and (outputs.sources.get(page, source) == source or not (outputs.folder / page).exists())
        )
        outputs.claim(page, f"{stem}.TextGrid", f"{stem}-files/")
        outputs.sources[page] = source
        pages.append(page)
    return pages


@torch.no_grad()
def explain(model: Model, workspace: Workspace, rows: Sequence[Row], pages: Sequence[Path]) -> list[Prediction]:
    extracted = model.extract(workspace, rows)
    return [_explain(model, workspace, extracted.take([index]), page) for index, page in enumerate(pages)]


def _explain(model: Model, workspace: Workspace, one: Extracted, page: Path) -> Prediction:
    (prediction,), row = model.score(one), one.rows[0]
    sections: list[Section] = []
    tiers: Tiers = {}
    columns, notices = {"probability": prediction}, []
    for stream, part in zip(model.streams, one.streams, strict=True):
        (own,) = stream.score(part)
        if isinstance(stream.frontend, MouthFeatures):
            source = "lips"
            sections.append(explain_lips(stream.frontend, workspace, part.rows[0]))
        else:
            source = "sound"
            if not own.failure:
                section, tiers = explain_speech(stream, workspace, part)
                sections.append(section)
        if len(model.streams) > 1:
            columns[f"from the {source} alone"] = own
            notices += [f"The {source} could not be used: {own.status}."] * bool(own.failure and not prediction.failure)

    span = f", from {row.start:g} s to {f'{row.end:g} s' if row.end else 'its end'}" * bool(row.start or row.end)
    notices = notices or [f"{prediction.note.capitalize()}."] * bool(prediction.note)
    top: list[Block] = [f"The recording is {row.path or row.id}{span}.", *map(Notice, notices)]
    if (said := prediction.predicted) is None:
        top.append(Notice(f"This recording could not be classified: {prediction.status}."))
    else:
        top.append(
            f'The model says "{said}", with a probability of {percent(prediction.probabilities[said])}.'
            + f' The manifest says "{row.label}".' * bool(row.label)
            + " It chooses among the classes that it was fitted on, whatever the speaker's accent really is."
        )
        if model.has_heard([row.speaker]):
            top.append(Notice("The model was fitted or tuned on a speaker of this name, so it may know the voice."))
        shown = {name: own.probabilities for name, own in columns.items() if not own.failure}
        ranked = sorted(model.classes, key=lambda label: -prediction.probabilities[label])
        table = [[label, *(Share(own[label]) for own in shown.values())] for label in ranked]
        top.append(Table("probabilities", "The whole recording.", ["class", *shown], table, limit=10))
    grid = page.with_suffix(".TextGrid")
    write_page(page, f"What decided {row.id}", top, [section for section in sections if section.blocks])
    if tiers:
        last = max(intervals[-1].end for intervals in tiers.values())
        write_textgrid(grid, tiers, max(last, span_seconds(row._replace(start=0.0, end=None))))
    return prediction
