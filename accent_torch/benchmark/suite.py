"""Run the chosen stages and recipes at each size, and lay the results out as a table and as JSON values."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from accent_torch.benchmark.recipes import RecipeRun
from accent_torch.benchmark.stages import STAGES, Setting, Work
from accent_torch.benchmark.timing import measure
from accent_torch.data.manifest import Row, read_manifest
from accent_torch.data.synthetic import write_corpus
from accent_torch.errors import InputError
from accent_torch.model.base import Model
from accent_torch.ops.precision import full_precision

ROWS = {"small": 24, "large": 192}
HEADER = f"{'':22}{'input':>19}{'warm-up':>10}{'median':>10}{'quartiles':>22}{'per second':>12}{'peak MB':>9}"
Result = dict[str, Any]


def run_suite(
    stages: Sequence[str],
    recipes: dict[str, Model],
    sizes: Sequence[str],
    corpus: Sequence[Row] | None,
    device: torch.device,
    repeats: int,
) -> Iterator[Result]:
    """Without a corpus, one is generated."""
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            rows = cache(partial(_rows, corpus, ROWS[size], Path(folder)))
            for name in stages:
                prepare = partial(STAGES[name], Setting(rows, device, size == "large"))
                with torch.no_grad(), full_precision():
                    result = _attempt(partial(_time_stage, prepare, device, repeats))
                yield {"kind": "stage", "name": name, "size": size} | result
            for name, model in recipes.items():
                result = _attempt(partial(_time_recipe, model, rows, device, repeats))
                yield {"kind": "recipe", "name": name, "size": size} | result


def _rows(corpus: Sequence[Row] | None, count: int, folder: Path) -> list[Row]:
    """Up to `count` rows, spread evenly over the classes' speakers."""
    if corpus is None:
        return read_manifest(write_corpus(folder, speakers=count // 2, clips=2))
    ordered, count = sorted(corpus, key=lambda row: (row.label, row.speaker)), min(count, len(corpus))
    return [ordered[number * len(ordered) // count]._replace(split="") for number in range(count)]


def _attempt(timed: Callable[[], Result]) -> Result:
    try:
        return timed()
    except InputError as error:
        return {"skipped": str(error)}


def _time_stage(prepare: Callable[[], Work], device: torch.device, repeats: int) -> Result:
    work = prepare()
    timing = measure(work.run, device, repeats)
    low, median, high = timing.quartiles
    summary = {"median_seconds": median, "quartile_seconds": [low, high], "per_second": work.amount / median}
    return {"amount": work.amount, "unit": work.unit} | summary | asdict(timing)


def _time_recipe(model: Model, rows: Callable[[], Sequence[Row]], device: torch.device, repeats: int) -> Result:
    run = RecipeRun(model, rows(), device)
    result = _time_stage(lambda: Work(run, len(run.rows), "recordings"), device, repeats)
    parts = run.parts()
    return result | {
        "failed": len(run.rows) - run.succeeded,
        "parts": parts,
        "limit": max(parts, key=parts.__getitem__),
    }


def table_line(result: Result) -> str:
    if "skipped" in result:
        return f"{result['name']:22}skipped: {result['skipped']}"
    amount, (low, high) = f"{result['amount']:,.0f} {result['unit']}", map(_duration, result["quartile_seconds"])
    memory = result["peak_device_mb"] or result["peak_memory_mb"]
    line = f"{result['name']:22}{amount:>19}{_duration(result['warm_up_seconds']):>10}"
    line += f"{_duration(result['median_seconds']):>10}{f'{low} to {high}':>22}"
    line += f"{result['per_second']:>12,.{int(result['per_second'] < 100)}f}{f'{memory:,.0f}' if memory else '-':>9}"
    if "parts" in result:
        shares = ", ".join(
            f"{name} {part / sum(result['parts'].values()):.0%}" for name, part in result["parts"].items()
        )
        line += f"\n  limit: {result['limit']} ({shares})" + f"; {result['failed']} failed" * bool(result["failed"])
    return line


def _duration(seconds: float) -> str:
    return (
        f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s" if seconds < 100 else f"{seconds:.0f} s"
    )
