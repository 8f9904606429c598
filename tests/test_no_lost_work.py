"""A user's files and stored features outlast interruptions, damage and other jobs."""

import json
import os
import random
import shlex
import shutil
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest
import torch
import yaml
from support import arguments, evaluate, predicted, read_csv, records, run, write_records

import accent_torch
from accent_torch.cli.main import main
from accent_torch.errors import InputError
from accent_torch.formats.files import write_file
from accent_torch.formats.outputs import RECORD, Outputs
from accent_torch.media import decoder
from accent_torch.media.decoder import Decoder
from accent_torch.networks import face_weights

COMMAND = [sys.executable, "-m", "accent_torch"]


@pytest.fixture
def decoded(monkeypatch):
    ids, read = [], Decoder.read
    monkeypatch.setattr(Decoder, "read", lambda self, row: ids.append(row.id) or read(self, row))
    return ids


def terminated(line, ready):
    """Its exit status and messages, if it gets SIGTERM once it is `ready`."""
    with subprocess.Popen([*COMMAND, *line], stderr=subprocess.PIPE, text=True) as job:
        while not ready() and job.poll() is None:
            time.sleep(0.02)
        job.terminate()
        messages = job.communicate(timeout=60)[1]
    return job.returncode, messages


def test_sigterm_in_fine_tuning_gives_the_command_that_resumes(corpus, store, phonetic_model, tmp_path):
    out, endless = (
        shutil.copytree(phonetic_model.parent, tmp_path / "out"),
        {"class_path": "EarlyStopping", "init_args": {"monitor": "val/loss", "patience": 999}},
    )
    line = arguments(
        "fit",
        config="phonetic",
        data_manifest=corpus,
        data_store=store,
        out=out,
        trainer_max_epochs=999,
        trainer_callbacks=json.dumps(endless),
    )
    status, messages = terminated(line, (out / "checkpoints/last.ckpt").exists)
    assert (status, (out / "model.ckpt").read_bytes()) == (143, phonetic_model.read_bytes())
    program, *resume = shlex.split(messages.splitlines()[-1])
    assert (program, resume[-2]) == ("accent-torch", "--ckpt_path")
    epochs = torch.load(resume[-1])["epoch"] + 2
    assert main([*resume, "--trainer.max_epochs", str(epochs)]) == 0
    assert torch.load(resume[-1])["epoch"] == epochs - 1


def test_sigterm_in_extraction_leaves_nothing(corpus, tmp_path):
    rows = [row | {"start": n / 1000} for n in range(300) for row in records(corpus)]
    line = arguments(
        "fit", config="phonetic", data_manifest=write_records(tmp_path / "m.csv", rows), out=tmp_path / "out"
    )
    status, messages = terminated(line, lambda: any(tmp_path.glob("out/.features-*/*/*.safetensors")))
    assert (status, "Traceback" in messages, list((tmp_path / "out").iterdir())) == (143, False, [])


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("fit", "config.yaml"),
        ("fit", "model.ckpt"),
        ("test", "metrics.json"),
        ("test", "predictions.csv"),
        ("test", "report-files/scores.csv"),
        ("evaluate", "report.html"),
    ],
)
def test_only_our_own_unedited_outputs_are_replaced(
    corpus, unseen, store, phonetic_model, tmp_path, capsys, command, name
):
    options = (
        {"ckpt_path": phonetic_model, "data_manifest": unseen}
        if command == "test"
        else {"config": "phonetic", "data_manifest": corpus}
    )
    options |= {"out": tmp_path, "data_store": store} | ({"protocol": "holdout"} if command == "evaluate" else {})
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    file.write_text("mine")
    assert (run(command, **options), file.read_text()) == (1, "mine")
    file.unlink()
    assert (run(command, **options), run(command, **options)) == (0, 0)
    file.write_bytes(edited := file.read_bytes() + b" ")
    assert (run(command, **options), file.read_bytes()) == (1, edited)
    assert f"{file} has been edited" in capsys.readouterr().err


def test_a_run_that_fails_replaces_nothing(corpus, phonetic_model, tmp_path):
    good = predicted(phonetic_model, records(corpus)[:1], tmp_path)
    assert run("predict", "typo.wav", ckpt_path=phonetic_model, out=tmp_path / "p.csv") == 1
    assert read_csv(tmp_path / "p.csv") == good


def test_earlier_results_go_but_not_other_files_nor_any_outside_the_folder(tmp_path):
    def write(*names):
        with Outputs(tmp_path / "out", "tables/") as outputs:
            for name in names:
                write_file(outputs.staging / "tables" / name, "ours")

    write("a", "b")
    for mine in (tmp_path / "out/tables/mine", tmp_path / "outside"):
        mine.write_text("ours")
    record = tmp_path / "out" / RECORD
    record.write_text(record.read_text() + record.read_text().replace("tables/a", "tables/../../outside") + '\n["cut')
    write("a")
    assert sorted(file.name for file in tmp_path.rglob("*") if file.is_file()) == [RECORD, "a", "mine", "outside"]


def test_a_shard_with_zeros_inside_is_extracted_again(corpus, phonetic_model, tmp_path, decoded):
    expected = predicted(phonetic_model, rows := records(corpus)[:4], tmp_path, data_store=tmp_path / "store")
    for shard in tmp_path.glob("store/*/*.safetensors"):
        shard.write_bytes(shard.read_bytes()[:-2000] + bytes(1000) + shard.read_bytes()[-1000:])
    with pytest.raises(InputError, match="damaged"):
        accent_torch.open_store(tmp_path / "store")[0]
    assert predicted(phonetic_model, rows, tmp_path, data_store=tmp_path / "store") == expected
    assert len(decoded) == 8


def test_no_flipped_bit_changes_a_checkpoint_unnoticed(phonetic_model, tmp_path):
    content, expected, refused = phonetic_model.read_bytes(), torch.load(phonetic_model), 0
    draw, directory = random.Random(0), content.index(b"PK\1\2")
    for place in [*draw.sample(range(directory), 100), *draw.sample(range(directory, len(content)), 100)]:
        (tmp_path / "a.ckpt").write_bytes(
            content[:place] + bytes([content[place] ^ 1 << draw.randrange(8)]) + content[place + 1 :]
        )
        try:
            found = accent_torch.load(tmp_path / "a.ckpt", "cpu")
        except InputError:
            refused += 1
        else:  # the bit was one of padding, or of a date
            torch.testing.assert_close(found.state_dict(), expected["state_dict"], atol=0, rtol=0, equal_nan=True)
    assert refused > 100


@pytest.mark.parametrize("kills", [1, 2])
def test_a_decoder_that_is_killed_is_tried_again(corpus, tmp_path, monkeypatch, kills):
    start, doomed = decoder._start, list(range(kills))

    def started():
        process = start()
        if doomed:
            doomed.pop()
            process.kill()
        return process

    monkeypatch.setattr(decoder, "_start", started)
    options = {
        "config": "phonetic",
        "data_manifest": write_records(tmp_path / "m.csv", records(corpus)[:1]),
        "out": tmp_path / "store",
    }
    assert [run("extract", **options) for _ in range(2)] == [kills - 1, 0]


def test_rows_with_and_without_landmark_files_share_a_store(corpus, real_data, tmp_path):
    rows = [*records(corpus)[:3], {"path": real_data / "grid/s1/bbaf2n.mp4", "end": 1.5}]
    assert (
        run(
            "extract",
            config="visual-paper",
            model_frontend_outputs="[landmarks]",
            data_manifest=write_records(tmp_path / "m.csv", rows),
            out=tmp_path / "store",
        )
        == 0
    )
    assert sorted(clip["landmarks"].shape[1] for clip in accent_torch.open_store(tmp_path / "store")) == [
        68,
        68,
        68,
        468,
    ]


def test_every_stored_column_is_reachable_and_none_that_is_stale(corpus, encoder, tmp_path):
    rows = [row | {"id": "a"} for row in records(corpus)[:2]]

    def columns(recipe, row):
        assert (
            run(
                "extract",
                config=recipe,
                model_frontend_model=encoder,
                model_head_layers="[1]",
                data_manifest=write_records(tmp_path / "m.csv", [row]),
                out=tmp_path / "store",
            )
            == 0
        )
        return set(accent_torch.open_store(tmp_path / "store")["a"])

    deep = columns("phonetic-deep", rows[0])
    assert columns("pooled", rows[0]) == deep | {"stretches:1"} > {"frames:1"}
    assert columns("pooled", rows[1]) == {"stretch", "window_stretches", "stretches:1"}


def test_the_same_content_has_the_same_key(corpus, tmp_path, decoded):
    for place in ("here", "there"):
        (tmp_path / place).mkdir()
        rows = [
            {
                c: shutil.copy(row[c], tmp_path / place / f"{place}{n}{Path(row[c]).suffix}")
                for c in ("path", "alignment")
            }
            | {"speaker": place}
            for n, row in enumerate(records(corpus)[:3])
        ]
        assert (
            run(
                "extract",
                config="phonetic",
                data_manifest=write_records(tmp_path / "m.csv", rows),
                out=tmp_path / "store",
            )
            == 0
        )
    assert len(decoded) == 3


def test_a_read_only_store_is_read(corpus, tmp_path, monkeypatch, decoded):
    store = tmp_path / "store"
    assert run("extract", config="phonetic", data_manifest=corpus, out=store) == 0
    before, access = sorted(store.rglob("*")), os.access
    monkeypatch.setattr(
        os,
        "access",
        lambda path, mode: access(path, mode) and not (mode == os.W_OK and Path(path).is_relative_to(store)),
    )  # root may write anywhere
    rows = [row | {"id": f"other {n}"} for n, row in enumerate(records(corpus))]
    decoded.clear()
    metrics = evaluate(
        tmp_path / "out",
        config="phonetic",
        data_manifest=write_records(tmp_path / "m.csv", rows),
        data_store=store,
        folds=2,
    )
    assert (metrics["scored"], sorted(store.rglob("*"))) == (24, before)
    assert len(decoded) == 48  # for the shortcuts' cues and the harsh copies alone


def test_a_saved_config_pins_no_accelerator(phonetic_model):
    settings = yaml.safe_load(phonetic_model.with_name("config.yaml").read_text())
    assert (settings["trainer"]["accelerator"], settings["trainer"]["precision"], settings["data"]["num_workers"]) == (
        "auto",
        None,
        None,
    )


@pytest.mark.parametrize(
    ("srun", "devices", "message"),
    [
        ({}, 1, ""),
        ({}, 2, ""),
        ({"SLURM_STEP_ID": "0"}, 2, "--ntasks-per-node"),
        ({"SLURM_STEP_ID": "0", "SLURM_NTASKS_PER_NODE": "4"}, 2, "4 processes were started for 2"),
    ],
)
def test_sbatch_without_srun_starts_the_ranks_itself(corpus, tmp_path, srun, devices, message):
    slurm = {
        "SLURM_NTASKS": "4",
        "SLURM_PROCID": "0",
        "SLURM_LOCALID": "0",
        "SLURM_NODEID": "0",
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NAME": "job",
    }
    line = arguments(
        "extract",
        config="phonetic",
        data_manifest=corpus,
        out=tmp_path,
        trainer_devices=devices,
        trainer_accelerator="cpu",
    )
    done = subprocess.run(
        [*COMMAND, *line],
        env=os.environ | slurm | srun,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert (done.returncode, "Traceback" in done.stderr) == (bool(message), False)
    assert message in done.stderr if message else len(accent_torch.open_store(tmp_path)) == 24


def test_the_tracker_is_fetched_in_an_environment_without_pip(real_data, tmp_path, monkeypatch):
    venv.create(tmp_path / "bare", with_pip=False, symlinks=True)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bare/bin/python"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    assert subprocess.run([sys.executable, "-c", "import pip"], capture_output=True, check=False).returncode
    assert face_weights.are_genuine(face_weights._download())
