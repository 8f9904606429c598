"""Have the accent-torch that is first on the path write checkpoints, predictions and a store into a folder."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import transformers

import accent_torch
from accent_torch.data.synthetic import write_corpus

out, clips = Path(sys.argv[1]).absolute(), Path(__file__).parent / "clips"
recipes = [path.stem for path in sorted((Path(accent_torch.__file__).parents[1] / "configs").glob("*.yaml"))]
out.mkdir()


def run(*line):
    subprocess.run([sys.executable, "-P", "-m", "accent_torch", *map(str, line)], check=True)


with tempfile.TemporaryDirectory() as name:
    corpus, encoder, model = write_corpus(Path(name) / "corpus", speakers=10), Path(name) / "encoder", Path(name)
    if not clips.exists():
        write_corpus(clips, speakers=2, clips=1, seed=1)
    clips = shutil.copytree(clips, Path(name) / "clips")  # a store remembers where its files were
    sizes = {"attention_heads": 2, "ffn_dim": 16, "layers": 2}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.WhisperConfig(d_model=16, init_std=0.2, **sizes)
    transformers.WhisperForConditionalGeneration(config).half().save_pretrained(encoder)
    deep = ["--model.frontend.model", encoder]
    options = {
        "phonetic-deep": deep,
        "pooled": deep,
        "audiovisual": [*deep, "--model.lips_head.words", 4],
        "visual": ["--model.head.words", 4],
        "visual-paper": ["--model.head.sizes", "[16]"],
        "hmm": ["--model.head.components", 2],
    }
    for recipe in recipes:
        run("fit", "--config", recipe, "--data.manifest", corpus, "--out", model, *options.get(recipe, []))
        checkpoint = shutil.copy(model / "model.ckpt", out / f"{recipe}.ckpt")
        data = ["--data.manifest", clips / "manifest.csv"]
        run("predict", "--ckpt_path", checkpoint, *data, "--out", out / f"{recipe}.csv")
    run("fit", "--config", "phonetic", "--model.aligner.minutes", 5, "--data.manifest", corpus, "--out", model)
    (out / "config.yaml").write_text((model / "config.yaml").read_text().replace(str(corpus), "corpus.csv"))
    for recipe, features in (("phonetic", "Segment"), ("visual-paper", "Mouth")):
        run("extract", "--config", recipe, *data, "--out", out / "store")
        np.savez(out / f"{features}.npz", **accent_torch.open_store(out / "store", features).arrays(0))
