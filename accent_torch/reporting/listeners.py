"""The section of a report that sets listeners beside the model."""

from collections.abc import Sequence

from accent_torch.listening import analysis
from accent_torch.listening.answers import Answer
from accent_torch.model.predictions import Prediction
from accent_torch.reporting import charts
from accent_torch.reporting.page import Figure, Notice, Section, Share, Table

_EFFECTS = {
    "speaker-background": "By the speaker's language background.",
    "listener-background": "By the listener's first language.",
    "segment-length": "By the length of the segment.",
    "time-into-test": "By time into the test: each listener's answers, in the order given.",
}


def named(judges: str, answers: Sequence[Answer]) -> str:
    """A figure can be taken out of its page, so it must itself say that its listeners are simulated."""
    return judges.replace("listeners", "simulated listeners") if any(a.simulated for a in answers) else judges


def listeners(answers: Sequence[Answer], excerpts: Sequence[Prediction], comparison: analysis.Comparison) -> Section:
    names, segments = sorted({a.listener for a in answers}), {a.segment.id for a in answers}
    section = Section("Listeners")
    if simulated := {answer.listener for answer in answers if answer.simulated}:
        section.blocks.append(
            Notice(f"{len(simulated)} of these {len(names)} listeners are simulated. This is not a human result.")
        )
    section.blocks.append(
        f"{len(names)} listeners gave {len(answers)} answers on {len(segments)} segments. The model scored "
        f"{comparison.shared} of those segments, each cut out as the listeners heard it. Intervals come from "
        "resampling both the speakers and the listeners."
    )
    left_out = [
        [p.id, p.row.path, p.row.label, p.status if p.failure else "no listener answered it"]
        for p in excerpts
        if p.failure or p.id not in segments
    ]
    if left_out:
        caption = "Segments that are left out of the comparison."
        section.blocks.append(Table("left-out-segments", caption, ["segment", "recording", "class", "why"], left_out))
    if comparison.judges:
        classes = list(comparison.judges[0].recall)
        header = ["judge", "UAR", *(f"recall {label}" for label in classes)]
        shown = [named(judge.name, answers) for judge in comparison.judges]
        rows = [[named(judge.name, answers), judge.uar, *judge.recall.values()] for judge in comparison.judges]
        chart = charts.bars(shown, [judge.uar for judge in comparison.judges], "UAR", 1 / len(classes))
        section.blocks += [
            Figure(chart, Table("listeners-and-model", "On the same segments.", header[:2], [r[:2] for r in rows])),
            Table("listeners-by-class", "The same, for each class. A tied majority is shared out.", header, rows),
        ]
    caption = "Agreement beyond chance: 1 is perfect, and 0 is what guessing gives."
    section.blocks.append(Table("agreement", caption, ["between", "measure", "value"], comparison.agreement))
    header = ["answers", "right", "against the first", "mean strength", "the model, right"]
    for name, levels in analysis.effects(answers, excerpts).items():
        section.blocks.append(Table(name, _EFFECTS[name], [name.replace("-", " "), *header], levels))
    section.blocks.append(
        "Strength runs from 1 (none) to 5 (very strong). "
        "A difference, in percentage points, is likely to be real if its interval leaves out zero. The model neither "
        "tires nor has a first language, so its column shows whether a group merely held easier segments."
    )
    own = {name: [a for a in answers if a.listener == name] for name in names}
    each = [[name, a[0].language, len(a), Share(sum(one.right for one in a) / len(a))] for name, a in own.items()]
    section.blocks.append(Table("listeners", "Each listener.", ["listener", "language", "answers", "right"], each, 30))
    return section
