"""Build media files and manifests, and run the product on them."""

import csv
import json
import tempfile
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import torch

from accent_torch.cli.main import main
from accent_torch.errors import Failure
from accent_torch.extraction.resources import Resources
from accent_torch.extraction.workspace import Workspace
from accent_torch.formats.alignments import read_intervals
from accent_torch.media.audio import read_audio
from accent_torch.ops.memory import limited_to


def _add_sound(container, samples, rate, codec, start=0.0):
    samples = np.atleast_2d(samples).astype(np.float32)
    layout = ["mono", "stereo"][len(samples) - 1]
    stream = container.add_stream(codec, rate, layout=layout)
    if not codec.startswith(("pcm", "flac")):
        stream.codec_context.bit_rate = 96_000
    frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
    frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), round(start * rate)
    return stream, frame


def write_audio(path, samples, rate=16000, codec="pcm_s16le"):
    with av.open(str(path), "w") as container:
        stream, frame = _add_sound(container, samples, rate, codec)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def write_video(
    path,
    pictures,
    times=None,
    *,
    codec="libx264",
    pix_fmt="yuv420p",
    rotation=0,
    aspect=None,
    full_range=False,
    sound=None,
    sound_start=0.0,
    options=None,
    crf=10,
):
    """Pictures are RGB or grey arrays, at 25 a second unless `times` are given."""
    with av.open(str(path), "w", container_options=options or {}) as container:
        stream = container.add_stream(codec, 25, pix_fmt=pix_fmt, time_base=Fraction(1, 1000))
        stream.codec_context.height, stream.codec_context.width = pictures[0].shape[:2]
        stream.codec_context.time_base = Fraction(1, 1000)
        if codec in ("libx264", "libx265"):
            quiet = {"x265-params": "log-level=none"} if codec == "libx265" else {}
            stream.codec_context.options = {"crf": str(crf), "preset": "ultrafast", "g": "25"} | quiet
        if rotation:
            stream.set_display_rotation(rotation)
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        stream.codec_context.color_range = 2 if full_range else 1
        audio = sound is not None and _add_sound(container, sound, 16000, "pcm_s16le", sound_start)
        for index, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24" if picture.ndim == 3 else "gray")
            frame = frame.reformat(format=pix_fmt, src_color_range=2, dst_color_range=2 if full_range else 1)
            frame.pts, frame.time_base = (
                round(1000 * (index / 25 if times is None else times[index])),
                Fraction(1, 1000),
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        if audio:
            container.mux([*audio[0].encode(audio[1]), *audio[0].encode(None)])
    return path


def read_pictures(path):
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def read_csv(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def records(manifest):
    """A manifest's rows as dicts, with absolute paths."""
    files = ("path", "alignment", "landmarks")
    return [
        row | {name: str(manifest.parent / row[name]) for name in files if name in row} for row in read_csv(manifest)
    ]


def write_records(path, rows, without=()):
    with path.open("w", encoding="utf-8", newline="") as file:
        names = [name for name in dict.fromkeys(name for row in rows for name in row) if name not in without]
        writer = csv.DictWriter(file, names, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    return path


def arguments(command, *media, **options):
    """A command line; `data_manifest=` stands for `--data.manifest`."""
    line = [command]
    for name, value in options.items():
        for prefix in ("model_head_", "model_frontend_", "model_aligner_", "data_", "trainer_"):
            name = name.replace(prefix, prefix.replace("_", ".")) if name.startswith(prefix) else name
        line += [f"--{name}", str(value)]
    return [*line, *map(str, media)]


def run(command, *media, **options):
    return main(arguments(command, *media, **options))


def evaluate(out, **options):
    assert run("evaluate", out=out, **options) == 0
    return json.loads((out / "metrics.json").read_text(encoding="utf-8"))


def features(frontend, rows, columns=(), precision=torch.float32, **resources):
    """Each row's arrays, or its failure."""
    with tempfile.TemporaryDirectory() as folder, limited_to(resources.get("batch_mb")):
        found = Workspace(Path(folder), Resources(**resources), precision=precision).extract(frontend, rows, columns)
        return [result if isinstance(result, Failure) else found.store.entry(result) for result in found.results]


def assert_same(actual, expected, tolerance=1e-3):
    assert actual.keys() == expected.keys()
    for name in expected:
        if expected[name].dtype.kind == "f":
            np.testing.assert_allclose(actual[name], expected[name], atol=tolerance, rtol=0, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)


def write_encoder(folder, family="whisper", width=16):
    """A three-layer model with random weights, saved as one from the hub would be."""
    import transformers

    torch.manual_seed(0)
    if family == "whisper":
        sizes = {
            "encoder_attention_heads": 2,
            "decoder_attention_heads": 2,
            "encoder_ffn_dim": 32,
            "decoder_ffn_dim": 8,
        }
        config = transformers.WhisperConfig(d_model=width, encoder_layers=3, decoder_layers=1, init_std=0.2, **sizes)
        model = transformers.WhisperForConditionalGeneration(config)
    else:
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "conv_dim": [8] * 7}
        model = transformers.AutoModelForCTC.from_config(
            transformers.AutoConfig.for_model(family, num_hidden_layers=3, vocab_size=32, **sizes)
        )
    model.save_pretrained(folder)
    return model.eval()


def with_transcripts(corpus, folder):
    """The rows with a word for each phone in place of their alignments, and the lexicon of those words."""
    rows = records(corpus)
    for row in rows:
        row["transcript"] = " ".join(i.label for i in read_intervals(Path(row.pop("alignment"))) if i.label)
    symbols = {symbol for row in rows for symbol in row["transcript"].split()}
    (folder / "lexicon.txt").write_text("".join(f"{symbol} {symbol}\n" for symbol in symbols))
    return rows, folder / "lexicon.txt"


def write_whisper(folder):
    """A recogniser with random weights, whose 26 words are one letter each."""
    import transformers

    sizes = {"attention_heads": 2, "ffn_dim": 24, "layers": 2}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = {"pad_token_id": 26, "bos_token_id": 26, "eos_token_id": 26, "decoder_start_token_id": 27}
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(vocab_size=32, d_model=16, init_std=1.0, **sizes, **tokens)
    )
    model.generation_config.no_timestamps_token_id, model.generation_config._from_model_config = 31, False
    model.save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({f"Ġ{chr(97 + n)}": n for n in range(26)}))
    return str(folder)


def sound_of(row, rate=16000):
    return np.concatenate(list(read_audio(Path(row["path"]), rate)))


def predicted(model, rows, folder, **options):
    """What `predict` writes for these rows."""
    run(
        "predict",
        ckpt_path=model,
        data_manifest=write_records(folder / "given.csv", rows),
        out=folder / "p.csv",
        **options,
    )
    return read_csv(folder / "p.csv")
