"""What a job says where there is no terminal."""

import re
import time
import types

import huggingface_hub
from support import records, run, write_records

from accent_torch.extraction import progress
from accent_torch.networks.pretrained import model_folder


def test_a_line_gives_the_recent_rate_and_the_time_left(monkeypatch):
    clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    tally, clock.now = progress.Tally("Extracting", 1000), 5
    tally.failed = 0
    assert tally.line() == "Extracting: 0 of 1000 in 0:00:05, 0/s, 0 failed, time left unknown"
    tally.done, tally.failed = 500, 3  # those that the store had
    for _ in range(20):
        clock.now, tally.done = clock.now + 5, tally.done + 10
        line = tally.line()
    assert line == "Extracting: 700 of 1000 in 0:01:45, 2/s, 3 failed, 0:02:30 left"


def test_lines_come_while_one_step_runs(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LINE_SECONDS", (0.01, 0.01))
    with progress.progress("Fitting", 1) as advance:
        deadline, printed = time.monotonic() + 30, ""
        while printed.count("Fitting: running for 0:00:") < 2:
            assert time.monotonic() < deadline
            printed += capsys.readouterr().err
        advance()
    assert "Fitting: done in" in capsys.readouterr().err.splitlines()[-1]


def test_a_command_counts_its_failures(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "LINE_SECONDS", (0.01, 0.01))
    rows = records(corpus)[:3]
    rows[1]["path"] = "gone.wav"
    assert run("extract", config="phonetic", data_manifest=write_records(tmp_path / "m.csv", rows), out=tmp_path) == 0
    printed = capsys.readouterr().err
    assert re.search(r"^Extracting: [012] of 3 in .* failed, .*left", printed, re.MULTILINE)
    assert re.search(r"^Extracting: 3 of 3 in 0:00:\d\d, [\d.]+/s, 1 failed\n\Z", printed, re.MULTILINE)
    assert not {"\r", "\x1b"} & {*printed}


def test_only_a_real_download_is_announced(tmp_path, monkeypatch, capsys):
    def download(name, dry_run=False, **_):
        if dry_run:
            return [types.SimpleNamespace(will_download=not any(tmp_path.iterdir()), file_size=151_000_000)]
        (tmp_path / "model.safetensors").touch()
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert model_folder("some/model", "") == tmp_path
    assert "Fetching some/model from the Hugging Face hub (151 MB" in capsys.readouterr().err
    assert model_folder("some/model", "") == tmp_path
    assert capsys.readouterr() == ("", "")
