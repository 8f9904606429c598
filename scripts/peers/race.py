"""Contestants take turns at one piece of work, and their times count only if their results agree."""

import time
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

import torch

from accent_torch.benchmark.timing import clock, quartiles

OURS = "accent-torch"
_LONG_SECONDS = 20  # a first run of this length needs no warming up, so it counts


class NotMeasured(Exception):
    pass


class Disagreement(Exception):
    pass


def installed(module: str) -> bool:
    if not (found := find_spec(module) is not None):
        print(f"\n{module} is not installed, so it does not take part.")
    return found


def timed(work: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    time.sleep(0.5)  # the last contestant's threads may still be spinning
    start = clock(device)
    result = work()
    return clock(device) - start, result


def race(
    work: str,
    contestants: Mapping[str, Callable[[], Any]],
    difference: tuple[str, Callable[[Any, Any], float], float] | None,
    options: Any,
    amount: tuple[float, str] | None = None,
) -> dict[str, Any]:
    """`difference` names a measure of our result against a peer's, computes it, and gives its limit."""
    firsts = {name: timed(run, options.device) for name, run in contestants.items()}
    peers, record = [name for name in contestants if name != OURS], {name: {} for name in contestants}
    for name in peers if difference else ():
        measure, compute, limit = difference
        record[name][measure] = found = float(compute(firsts[OURS][1], firsts[name][1]))
        if not found <= limit:
            raise Disagreement(f"{work}: the {measure} against {name} is {found:.3g}, and the limit is {limit:g}")
    long = min(first for first, _ in firsts.values()) > _LONG_SECONDS
    seconds = {name: [first] if long else [] for name, (first, _) in firsts.items()}
    while len(seconds[OURS]) < options.repeats and sum(map(sum, seconds.values())) < options.seconds:
        for name, run in contestants.items():
            seconds[name].append(timed(run, options.device)[0])

    print(f"\n{work} (timed runs: {len(seconds[OURS])})")
    for name, runs in seconds.items():
        low, median, high = quartiles(runs)
        notes = [f"{measure} {value:.2g}" for measure, value in record[name].items()]
        notes += [f"{amount[0] / median:,.0f} {amount[1]}"] if amount else []
        print(f"  {name:28}{median:9.4g} s ({low:.4g} to {high:.4g})  {', '.join(notes)}")
        record[name] |= {"first_seconds": firsts[name][0], "seconds": runs, "median_seconds": median}
    ratio = None
    if peers:
        ratio = min(record[name]["median_seconds"] for name in peers) / record[OURS]["median_seconds"]
        print(f"  {ratio:.2f} x the speed of the fastest peer", flush=True)
    return {"work": work, "amount": amount, "contestants": record, "ratio": ratio}
