import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from support import assert_same, evaluate, features, read_csv, records, run, write_audio, write_encoder, write_records

from accent_torch.data.manifest import Row, read_manifest
from accent_torch.errors import InputError
from accent_torch.frontends import SpeechEncoder
from accent_torch.frontends.encoder import band_limited, levelled
from accent_torch.networks.pretrained import ModelFiles, build_network
from accent_torch.ops.chunks import core_threads, on_cores
from accent_torch.ops.int8 import has_int8_products
from accent_torch.ops.memory import set_to
from accent_torch.ops.precision import full_precision


def network(folder, depth, device="cpu"):
    files = ModelFiles(str(folder))
    built = build_network(files.settings, files.tensors(), depth, torch.device(device), torch.float32)

    @full_precision()
    def layers(sound):
        return list(built.layers(built.inputs(sound), None, depth))

    layers.built = built
    return layers


@pytest.mark.parametrize("family", ["whisper", "wav2vec2", "hubert", "wavlm", "data2vec-audio"])
def test_layers_match_transformers(tmp_path, family, device):
    whole, whisper = write_encoder(tmp_path, family), family == "whisper"
    sound = torch.randn(2, 480_000 if whisper else 16_000) / 10
    extractor = transformers.WhisperFeatureExtractor() if whisper else transformers.Wav2Vec2FeatureExtractor()
    (inputs,) = extractor(list(sound.numpy()), sampling_rate=16_000, return_tensors="pt").values()
    expected = (whole.get_encoder() if whisper else whole.base_model)(inputs, output_hidden_states=True).hidden_states
    lower = network(tmp_path, 2, device)
    torch.testing.assert_close([layer.cpu() for layer in lower(sound.to(device))], expected[1:3], atol=2e-4, rtol=1e-3)
    assert lower(sound[:, :8000].to(device))[0].shape[1] in (24, 25)  # no padding


@pytest.mark.parametrize("family", ["whisper", "wav2vec2", "wav2vec2-conformer", "hubert", "wavlm", "data2vec-audio"])
def test_windows_that_share_a_batch_keep_their_own_frames(tmp_path, corpus, family, monkeypatch):
    write_encoder(tmp_path, family)
    monkeypatch.setattr("accent_torch.frontends.encoder._CPU_PADDING", 1 << 30)
    frontend, rows = SpeechEncoder(str(tmp_path), 2), read_manifest(corpus)[:4]
    for row, found in zip(rows, features(frontend, rows, ["segments:3"]), strict=True):
        assert_same(features(frontend, [row], ["segments:3"])[0], found, 5e-3)


def test_means_cover_the_right_frames_whatever_the_batch(encoder, corpus):
    frontend, columns = SpeechEncoder(encoder), ["segments:2", "stretches:100%"]
    rows = [*read_manifest(corpus)[:3], read_manifest(corpus)[3]._replace(start=1.0, end=2.5)]
    together = features(frontend, rows, columns)
    for row, found in zip(rows, together, strict=True):
        assert_same(features(frontend, [row], columns)[0], found, 5e-3)
    (window,) = frontend.reader()(rows[3])
    heard = band_limited(torch.from_numpy(window.samples)[None], 3800)
    layers = network(encoder, 3)(levelled(heard, heard.std()))
    first, stop = np.round((together[3]["time"][2] - 1) * 50).astype(int)
    second, last = (F.layer_norm(layer[0], (16,)) for layer in layers[1:])
    np.testing.assert_allclose(together[3]["segments:2"][2], second[first:stop].mean(0), atol=5e-3)
    np.testing.assert_allclose(together[3]["stretches:100%"][0], last.mean(0), atol=5e-3)


@pytest.mark.skipif(not has_int8_products(torch.device("cpu")), reason="it takes an x86 CPU")
def test_a_cpu_without_bfloat16_extracts_in_int8_and_trains_in_float32(tmp_path, corpus, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    write_encoder(tmp_path, width=32)
    frontend, rows = SpeechEncoder(str(tmp_path)), read_manifest(corpus)[:1]
    assert frontend.dtype == torch.int8
    assert frontend.network(3).weights["encoder.layers.2.fc1.weight"].dtype == torch.float32
    found, exact = (features(frontend, rows, ["frames:3"], dtype)[0]["frames:3"] for dtype in (None, torch.float32))
    assert 0.002 < np.abs(found - exact).mean() < 0.05
    frontend.precision, frontend.exact_by_default = None, True
    assert frontend.dtype == torch.float32


def test_windows_keep_every_segment_and_ignore_level_and_high_frequencies(encoder, corpus, tmp_path):
    row, short = read_manifest(corpus)[0], SpeechEncoder(encoder, window_seconds=2)
    assert len(list(short.reader()(row))) > 1
    assert len(features(short, [row], ["segments:1"])[0]["segments:1"]) == 24
    (window,) = SpeechEncoder(encoder).reader()(row)
    whistle = 0.05 * np.sin(np.arange(len(window.samples)) * 2.5) * np.hanning(len(window.samples))
    sounds = window.samples, (window.samples + whistle) / 4, np.random.default_rng(0).normal(0, 0.1, 32_000)
    rows = [
        Row("", str(write_audio(tmp_path / f"{n}.wav", sound, codec="pcm_f32le"))) for n, sound in enumerate(sounds)
    ]
    plain, changed, noise = features(SpeechEncoder(encoder, segments=False), rows, ["stretches:2"])
    np.testing.assert_allclose(changed["stretches:2"], plain["stretches:2"], atol=0.01)
    assert noise.reason == "no speech"


@pytest.mark.parametrize("recipe", ["phonetic-deep", "pooled"])
def test_a_checkpoint_holds_the_layers_it_needs_and_no_more(encoder, corpus, store, tmp_path, recipe):
    folder, data = shutil.copytree(encoder, tmp_path / "encoder"), {"data_manifest": corpus, "data_store": store}
    options = {"config": recipe, "model_frontend_model": folder, "model_head_layers": "[1, 67%]", **data}
    assert evaluate(tmp_path, folds=3, **options)["uar"] > 0.7
    assert run("fit", out=tmp_path, **options) == 0
    shutil.rmtree(folder)
    kept = torch.load(tmp_path / "model.ckpt")["state_dict"]["frontend.kept_weights"].numpy().tobytes()
    assert (b"layers.0." in kept, b"layers.2." in kept, b"decoder" in kept) == (True, False, False)
    some = write_records(tmp_path / "some.csv", records(corpus)[:4])
    assert run("predict", ckpt_path=tmp_path / "model.ckpt", data_manifest=some, out=tmp_path / "p.csv") == 0
    assert [row["predicted"] for row in read_csv(tmp_path / "p.csv")] == [row["label"] for row in read_csv(some)]


def test_pickled_weights_load_and_settings_cannot_bring_in_code(tmp_path):
    write_encoder(encoder := tmp_path / "new", "hubert")
    folder, sound = shutil.copytree(encoder, tmp_path / "old"), torch.randn(1, 8000)
    torch.save(ModelFiles(str(encoder)).tensors(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    planted = {"_attn_implementation_internal": "nobody/kernel", "auto_map": {"AutoModel": "planted.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | planted))
    loaded = network(folder, 1)
    assert loaded.built.model.config._attn_implementation == "sdpa"
    torch.testing.assert_close(loaded(sound), network(encoder, 1)(sound))


def test_unusable_models_get_a_message(encoder, corpus, tmp_path):
    with pytest.raises(InputError, match="has only 3 layers"):
        features(SpeechEncoder(encoder), read_manifest(corpus)[:1], ["segments:4"])
    files = ModelFiles(encoder)
    with pytest.raises(InputError, match="incomplete"):
        build_network(
            files.settings,
            {n: t for n, t in files.tensors().items() if "fc1" not in n},
            1,
            torch.device("cpu"),
            torch.float32,
        )
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(InputError, match="whisper, wav2vec2"):
        ModelFiles(str(tmp_path))


def test_a_group_of_windows_for_each_core_gives_the_same_frames(encoder, corpus, monkeypatch):
    rows, frontend, shared = read_manifest(corpus)[:8], SpeechEncoder(encoder, segments=False), []
    expected = features(frontend, rows, ["frames:50%"])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with ThreadPoolExecutor(2) as threads, set_to(core_threads, threads):
        monkeypatch.setattr(
            "accent_torch.frontends.encoder.on_cores", lambda *given: shared.append(given[1]) or on_cores(*given)
        )
        found = features(frontend, rows, ["frames:50%"])
    assert max(map(len, shared)) > 1
    for own, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(own["frames:50%"], other["frames:50%"], atol=0.01)
