"""`accent-torch mouths`."""

from collections.abc import Sequence
from contextlib import closing, nullcontext
from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from accent_torch.alignment.outputs import textgrid_names
from accent_torch.cli.job import Job, any_succeeded
from accent_torch.data.manifest import Row
from accent_torch.errors import Failure, InputError
from accent_torch.extraction.mouth_videos import LANDMARKS, VIDEO, MouthVideoPass
from accent_torch.extraction.workspace import Extracted
from accent_torch.formats.files import write_csv
from accent_torch.formats.outputs import Outputs
from accent_torch.frontends.mouth_video import FaceTrack
from accent_torch.model.predictions import summarise_notes

_MANIFEST, _FAILED = "manifest.csv", "failed.csv"
_COPIED = ("speaker", "label", "gender", "split", "transcript")


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("media", nargs="*", help="Files and folders, in place of a manifest.")
    add("--out", type=str, required=True, help=f"The folder for videos/, {_MANIFEST} and {_FAILED}.")
    add(
        "--size", type=int, default=96, help="Pixels a side, from 16 to 1024. Every size shows the same part of a face."
    )
    add("--frame_rate", type=float, default=25.0, help="Frames a second, from 1 to 240.")
    add("--grey", type=bool, default=False, help="Leave out the colour.")


def run(given: Namespace, job: Job) -> None:
    if not (16 <= given.size <= 1024 and 1 <= given.frame_rate <= 240):
        raise InputError("--size must be from 16 to 1024, and --frame_rate from 1 to 240.")
    for option in ("--model", "--data.tier", "--data.channel", "--data.recogniser"):
        job.refuse(option, False, "`mouths` only tracks and crops faces")
    if job.recipe.frontend or job.corpus.mouth_only:
        raise InputError("`mouths` takes whole faces, and no recipe. Leave out --data.mouth_only and --config.")
    stems = _stems(rows := job.corpus.read(given.media))
    outputs = Outputs(given.out, _MANIFEST, _FAILED, *(stem + kind for stem in stems for kind in (VIDEO, LANDMARKS)))
    tracker = FaceTrack(given.frame_rate).to(job.device, non_blocking=True)
    with outputs if job.writes else nullcontext(), job.workspace(outputs.folder) as workspace:
        tracker.prepare(rows)
        tracks = workspace.extract(tracker, rows, description="Tracking")
        staging = workspace.gather(outputs.staging.absolute())[0]
        work = MouthVideoPass(workspace, tracker, tracks, [staging / stem for stem in stems], given.size, given.grey)
        with closing(work):
            outcomes = workspace.run(work, "Cropping").outcomes()
        workspace.gather(None)  # every rank has closed its files
        notes = tracks.notes()
        if job.writes:
            outputs.succeeded = any_succeeded(outcomes)
            _write_tables(staging, tracks, [result for _, result in outcomes], stems, notes)
    job.close("Cropped", outcomes, summarise_notes((rows[at], note) for at, note in notes.items()), outputs.folder)


def _stems(rows: Sequence[Row]) -> list[str]:
    """Ids as paths of a bounded length. Folders lose their dots, so that none has the name of another row's file."""
    parts = (row.id[-500:].replace("\\", "/").rpartition("/") for row in rows)
    names = textgrid_names([Row(f"{folder.replace('.', '_')}/{name}", "") for folder, _, name in parts])
    return [f"videos/{name.rpartition('.')[0]}" for name in names]


def _write_tables(
    folder: Path, tracks: Extracted, results: Sequence[object], stems: Sequence[str], notes: dict[int, str]
) -> None:
    done, failed, keys = [], [], tracks.keys()
    for index, (row, result, stem) in enumerate(zip(tracks.rows, results, stems, strict=True)):
        if isinstance(result, Failure):
            failed.append([row.id, row.path, result.reason, result.detail])
            for kind in (VIDEO, LANDMARKS):
                (folder / (stem + kind)).unlink(missing_ok=True)
        else:
            own = [row.id, stem + VIDEO, stem + LANDMARKS, tracks.store.entries[keys[index]]["time"].rows]
            done.append([*own, *(getattr(row, name) for name in _COPIED), row.path, row.start, notes.get(index)])
    header = ["id", "path", "landmarks", "frames", *_COPIED, "source", "source_start", "note"]
    write_csv(folder / _MANIFEST, header, done)
    write_csv(folder / _FAILED, ["id", "path", "reason", "detail"], failed)
