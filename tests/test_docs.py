"""The manual's examples. Those of python.md run with the demo, in test_cli.py."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import read_csv, records, write_records

from accent_torch.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def commands(page):
    blocks = "".join(re.findall(r"```bash\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)).replace("\\\n", "")
    lines = [shlex.split(line, comments=True) for line in blocks.splitlines()]
    return [words[1:] for words in lines if words[:1] == ["accent-torch"] and "..." not in words]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_tutorial(encoder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setenv("MPLBACKEND", "agg")
    exec("\n".join(examples("docs/tutorial.md")).replace("openai/whisper-tiny", encoder), found := {})
    printed = capsys.readouterr().out
    assert (found["result"].scored, found["result"].failed) == (24, 0)  # this encoder's weights are random
    assert len(re.findall(r"speaker1[2-5] ok synthetic-\w+ -> synthetic-", printed)) == 8
    (from_file,) = found["model"].predict("synthetic/speaker15-0.mp4")
    assert found["prediction"].probabilities == pytest.approx(from_file.probabilities, abs=1e-3)
    assert [len(dots.get_offsets()) for dots in found["plt"].gca().collections] == [16, 16]
    assert (tmp_path / "embeddings.png").read_bytes().startswith(b"\x89PNG")
    found["plt"].close()


def test_the_users_own_head_and_front_end(corpus, unseen, tmp_path):
    """In processes that have not imported them. With -c, Python finds modules in its folder as a notebook does."""
    write_records(tmp_path / "corpus.csv", records(corpus)[::2])
    write_records(tmp_path / "other.csv", other := records(unseen))
    shutil.copy(other[0]["path"], tmp_path / "talk.mp4")
    program = ""
    for block in examples("docs/extending.md"):
        if named := re.match(r"# (\w+\.py)", block):
            (tmp_path / named[1]).write_text(block)
        else:
            program += block
    lines = commands(ROOT / "docs/extending.md")
    shell = f"from accent_torch.cli.main import main\nassert not any(map(main, {lines[::2]}))"
    subprocess.run([sys.executable, "-P", "-c", shell], cwd=tmp_path, check=True)
    shell = f"""import sys; from accent_torch.cli.main import main
assert main({lines[1][:1] + lines[1][3:]}) == 1 and not any(map(main, {lines[1::2]}))
sys.path[:] = ["", *(folder for folder in sys.path if folder != {str(tmp_path)!r})]
{program}
model.save("spectra.ckpt")"""
    ran = subprocess.run([sys.executable, "-P", "-c", shell], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert not ran.returncode, ran.stderr
    assert re.search("a Head called 'Logistic'.* --import", ran.stderr)
    assert f"predicted={other[0]['label']!r}" in ran.stdout and "[1, 32]" in ran.stdout
    for name in ("logistic", "spectra"):
        assert [row["predicted"] for row in read_csv(tmp_path / f"{name}.csv")] == [row["label"] for row in other]
        ours, theirs = (torch.load(tmp_path / path)["state_dict"] for path in (f"{name}.ckpt", f"{name}/model.ckpt"))
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


def test_the_commands_run_as_written(corpus, encoder, tmp_path, monkeypatch):
    """But for the pretrained encoder, which would be a download."""
    monkeypatch.chdir(tmp_path)
    rows = records(corpus)
    write_records(tmp_path / "corpus.csv", rows[:20:2])
    write_records(tmp_path / "other.csv", rows[20:23])
    for name in ("talk.mp3", "talk.mp4", "more-recordings/one.mp4"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(rows[-1]["path"], path)
        shutil.copy(rows[-1]["alignment"], path.with_suffix(".TextGrid"))
    pages = ["README.md", "docs/corpus.md", "docs/explain.md", "docs/extraction.md"]
    for line in [*(line for page in pages for line in commands(ROOT / page)), commands(ROOT / "docs/listening.md")[0]]:
        assert main(line + ["--model.frontend.model", encoder] * ("phonetic-deep" in line)) == 0, line
    assert [row["predicted"] for row in read_csv("predictions.csv")] == [rows[-1]["label"]] * 2
    assert (tmp_path / "explained/talk.explanation.html").exists()
    assert (tmp_path / "listening/index.html").exists()


@pytest.mark.parametrize("page", ["accuracy", "alignment", "listening", "papers", "recipes", "report", "training"])
def test_the_commands_that_need_other_data_are_understood(page):
    lines = [line for line in commands(ROOT / f"docs/{page}.md") if line[0] not in ("listen", "manifest")]
    assert lines
    for line in lines:
        with pytest.raises(SystemExit, match="0"):
            main([*("phonetic" if word == "RECIPE" else word for word in line), "--print_config"])


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (page, anchor)
