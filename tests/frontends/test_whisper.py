import json
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from accent_torch.alignment.recogniser import Transcriber, other_language
from accent_torch.errors import InputError, ItemError
from accent_torch.networks.whisper import Whisper
from accent_torch.ragged import Ragged


@pytest.fixture
def published(tmp_path):
    """A tiny random model, saved as transformers saves it."""
    sizes = {"attention_heads": 2, "ffn_dim": 24, "layers": 2}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = {"pad_token_id": 4, "bos_token_id": 4, "eos_token_id": 4, "decoder_start_token_id": 5}
    config = transformers.WhisperConfig(vocab_size=12, d_model=16, init_std=0.3, **sizes, **tokens)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    for name, parameter in model.named_parameters():
        parameter.data.add_(torch.randn_like(parameter) / 5 * name.endswith("bias"))  # they start at zero
    model.save_pretrained(tmp_path)
    (tmp_path / "vocab.json").write_text(json.dumps({"Ġcaf": 0, "Ã": 1, "©": 2, "!": 3, "<|endoftext|>": 4}))
    return model


@torch.no_grad()
def test_logits_equal_those_of_transformers(published, tmp_path):
    waveforms, tokens = [torch.randn(9000) / 9, torch.randn(50_000) / 99], torch.randint(12, (2, 5))
    spectra = transformers.WhisperFeatureExtractor()([w.numpy() for w in waveforms], sampling_rate=16_000)
    expected = published(torch.as_tensor(spectra.input_features), decoder_input_ids=tokens).logits
    whisper = Whisper(tmp_path, torch.device("cpu"))
    encoded, memory = whisper.encode(Ragged.from_list(waveforms).padded()), {}
    found = torch.cat([whisper.decode(part, encoded, memory) for part in tokens.split([3, 1, 1], 1)], 1)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    assert whisper.text([5, 0, 1, 2, 3, 4]) == " café!"


@pytest.mark.parametrize("name", ["model.safetensors", "vocab.json", "config.json"])
def test_a_damaged_file_is_refused_in_one_line(published, tmp_path, name):
    (tmp_path / name).write_text("damaged")
    with pytest.raises(InputError, match="is not a Whisper or CTC recogniser"):
        Transcriber(str(tmp_path))._loaded  # noqa: B018


@pytest.mark.parametrize(
    ("shares", "expected", "transcript", "found"),
    [
        ({"en": 0.001, "zh": 0.999}, "en", -3, "zh"),
        ({"en": 0.05, "zh": 0.95}, "en", -10, ""),  # a strong accent
        ({"en": 0.05, "nl": 0.95}, "en", -90, "nl"),
        ({"en": 0.6, "nl": 0.4}, "en", -200, ""),
        ({"gl": 0.005, "es": 0.995}, "gl", -90, ""),
        ({"gl": 0.0001, "en": 0.9999}, "gl", -3, "en"),
        ({}, "en", -200, ""),
    ],
)
def test_another_language_needs_more_than_the_likeliest_token(shares, expected, transcript, found):
    assert other_language({name: np.log(share) - 2 for name, share in shares.items()}, expected, transcript) == found


def test_a_recording_is_in_another_language_if_most_of_its_speech_is():
    text = {"text": np.frombuffer(b"yes", np.uint8)}
    assert Transcriber("").check(text, Counter({"": 30, "de": 20})) is None
    with pytest.raises(ItemError, match=r'other language: .*"de"'):
        Transcriber("").check(text, Counter({"": 30, "de": 20, "nl": 15}))
