"""How a job begins and ends: checks on where it will write, and its closing summary."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from accent_torch.data.files import write_csv
from accent_torch.data.manifest import Row
from accent_torch.errors import Failure, InputError
from accent_torch.evaluation.results import summarise


def output_folder(out: str | Path, manifest: str | None, *names: str) -> Path:
    """Make the folder before the work starts, and see that no output would replace the manifest."""
    folder = Path(out)
    if manifest and Path(manifest).resolve() in [(folder / name).resolve() for name in names]:
        raise InputError(f"The results would replace the manifest {manifest}. Give --out another name.")
    if folder.is_file():
        raise InputError(f"{folder} is a file. Give --out a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def predictions_file(out: str, manifest: str | None) -> Path:
    """Only earlier predictions may be replaced."""
    path = Path(out)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --out a file name, such as {path / 'predictions.csv'}.")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if not file.read(64).removeprefix(b"\xef\xbb\xbf").startswith(b"id,path,status,predicted"):
                raise InputError(f"{path} exists and does not hold predictions. Give --out another name.")
    output_folder(path.parent, manifest, path.name)
    return path


def store_to_fill(out: str | None, store: str | None) -> Path:
    if out and store and Path(out).resolve() != Path(store).resolve():
        raise InputError("--out and --data.store name different stores. Give one of them.")
    if not (named := out or store):
        raise InputError("Give --out STORE.")
    return output_folder(named, None)


def write_failures(folder: Path, outcomes: Sequence[tuple[Row, object]]) -> None:
    failed = ([row.id, row.path, r.reason, r.detail] for row, r in outcomes if isinstance(r, Failure))
    write_csv(folder / "failed.csv", ["id", "path", "reason", "detail"], failed)


def scratch_store(near: Path) -> tempfile.TemporaryDirectory[str]:
    """For a job without a store. Beside the output, it is on a real disk, and every node can reach it."""
    near.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix=".features-", dir=near, ignore_cleanup_errors=True)


def close(verb: str, outcomes: Sequence[tuple[Row, object]], unknown: Sequence[str], written: Path | None) -> None:
    if unknown:
        listed = ", ".join(unknown[:20]) + f" and {len(unknown) - 20} more" * (len(unknown) > 20)
        print(f"Not in the lexicon, so they cast no vote: {listed}")
    print(summarise(verb, outcomes) + (f"\nWrote {written}" if written else ""))
    if all(isinstance(outcome, Failure) for _, outcome in outcomes):
        raise InputError("No recording succeeded.")
