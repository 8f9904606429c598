"""The manual's examples. Those in Python run with the demo, in test_cli.py."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from support import read_csv, records, write_records

from accent_torch.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def commands(page):
    blocks = "".join(re.findall(r"```bash\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)).replace("\\\n", "")
    lines = [shlex.split(line, comments=True) for line in blocks.splitlines()]
    return [words[1:] for words in lines if words[:1] == ["accent-torch"] and "..." not in words]


def test_the_commands_run_as_written(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = records(corpus)
    write_records(tmp_path / "corpus.csv", rows[:12:2] + rows[12:16])
    write_records(tmp_path / "other.csv", rows[16:20])
    for name in ("talk.mp3", "talk.mp4", "more-recordings/one.mp4"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(rows[-1]["path"], path)
        shutil.copy(rows[-1]["alignment"], path.with_suffix(".TextGrid"))
    pages = ["README.md", "docs/corpus.md", "docs/explain.md", "docs/extraction.md"]
    for line in [*(line for page in pages for line in commands(ROOT / page)), commands(ROOT / "docs/listening.md")[0]]:
        assert main(line) == 0, line
    assert [row["predicted"] for row in read_csv("predictions.csv")] == [rows[-1]["label"]] * 2
    assert (tmp_path / "explained/talk.explanation.html").exists()
    assert (tmp_path / "listening/index.html").exists()


@pytest.mark.parametrize("page", ["accuracy", "alignment", "listening", "papers", "training"])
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
