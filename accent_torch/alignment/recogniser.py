"""Transcripts from a pretrained Whisper or CTC recogniser, for recordings that come with none."""

import json
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from accent_torch.data.manifest import Row
from accent_torch.errors import InputError, ItemError
from accent_torch.frontends.base import FrontEnd
from accent_torch.media.audio import SILENCE, Samples
from accent_torch.media.batches import MediaBatch
from accent_torch.media.waveforms import ExcerptReader
from accent_torch.networks.pretrained import file_digest, model_folder
from accent_torch.networks.wav2vec2 import quiet_transformers
from accent_torch.networks.whisper import Memory, Whisper, fits_int8
from accent_torch.ops.chunks import joined
from accent_torch.ops.memory import budget
from accent_torch.ops.precision import full_precision
from accent_torch.ragged import Batch, Ragged
from accent_torch.store.digests import Digests
from accent_torch.store.shards import Arrays
from accent_torch.transfer import upload

_RATE = 16_000
_MAX_TOKENS_PER_SECOND = 7
_CTC_VALUES_PER_SAMPLE = 320
_MOST_SILENT = math.log(0.6)
_LEAST_SURE = -2.0  # log probability a token; strong accents reach -1.5, with words that still sound like the speech
# In nats. Whisper confuses many other languages with their neighbours, and transcribes them less surely.
_MOST_DOUBT_OF_ENGLISH, _MOST_DOUBT, _TRANSCRIPT_WEIGHT = 4.0, 7.0, 1 / 40
_NOTE_ON_SPEECH = re.compile("speak|speech|talk|reading|language|inaudible", re.IGNORECASE)
_OPENS_NOTE = re.compile(r"[\[(*]")


class _Heard(NamedTuple):
    text: str
    other_language: str = ""  # its code


def _fetched_whisper(name: str) -> Path | None:
    """A Whisper that the hub's cache already holds whole, found without the hub's client or a request."""
    from huggingface_hub.constants import HF_HUB_CACHE

    root = Path(HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
    with suppress(OSError, ValueError):
        folder = root / "snapshots" / (root / "refs" / "main").read_text().strip()
        needed = "config.json", "generation_config.json", "vocab.json", "model.safetensors"
        if not Path(name).is_dir() and all((folder / file).is_file() for file in needed):
            return folder
    return None


class Transcriber(FrontEnd):
    revision = 2
    half_types = (torch.bfloat16, torch.float16)

    def __init__(self, model: str, language: str = "en") -> None:
        super().__init__()
        self.model, self.language = model, language

    @cached_property
    def folder(self) -> Path:
        return _fetched_whisper(self.model) or model_folder(self.model, "--data.recogniser")

    @property
    def takes_int8(self) -> bool:
        return fits_int8(self._config)

    def fingerprint(self) -> dict[str, Any]:
        files = sorted(file for file in self.folder.iterdir() if file.suffix in (".json", ".txt", ".safetensors"))
        return super().fingerprint() | {"model": {file.name: file_digest(file) for file in files}}

    def inputs(self, row: Row, digests: Digests) -> object:
        return None

    def columns(self, needed: Collection[str]) -> list[str]:
        if set(needed) - {"text"}:
            raise InputError("Transcriber is a step before the aligner, and cannot feed a head.")
        return ["text"]

    def reader(self) -> ExcerptReader:
        """Whisper keeps its 1,500 frames, and each decoder layer's keys and values of the text so far.

        Those are both the batch and the work on it, so they may fill both halves of the budget. CTC models take chunks.
        """
        itemsize = self.dtype.itemsize if self.dtype.is_floating_point else 4
        rows = 2 * 1500 + 2 * self._config.get("decoder_layers", 0) * (10 + 30 * _MAX_TOKENS_PER_SECOND)
        return ExcerptReader((4 << 20) + rows * self._config.get("d_model", 0) * itemsize * 7 // 12)

    @cached_property
    def _config(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError):  # loading the model names what is wrong
            return dict(json.loads((self.folder / "config.json").read_bytes()))
        return {}

    @cached_property
    def _loaded(self) -> Any:
        """A Whisper, or a CTC model with its processor."""
        try:
            if json.loads((self.folder / "config.json").read_bytes())["model_type"] == "whisper":
                return Whisper(self.folder, self.device, self.dtype)
            transformers = quiet_transformers()
            model = transformers.AutoModelForCTC.from_pretrained(
                self.folder, trust_remote_code=False, use_safetensors=True, dtype=self.dtype
            )
            processor = transformers.AutoProcessor.from_pretrained(self.folder, trust_remote_code=False)
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
            raise InputError(
                f'"{self.model}" is not a Whisper or CTC recogniser with safetensors weights: {cause}'
            ) from None
        return model.to(self.device, non_blocking=True).eval(), processor

    @full_precision()
    def forward(
        self, batch: MediaBatch, states: Sequence[Counter[str] | None], columns: Collection[str]
    ) -> tuple[Batch, Sequence[Counter[str]]]:
        """A state counts the samples of speech in each other language, and under "" those in the expected one."""
        excerpts, on_device = [piece.samples for piece in batch.pieces], batch["samples"].unbind()
        audible = [
            index for index, samples in enumerate(excerpts) if len(samples) > _RATE // 5 and np.ptp(samples) > SILENCE
        ]
        heard = dict.fromkeys(range(len(excerpts)), _Heard(""))
        if audible:
            recognise, source = (
                (self._whisper, on_device) if isinstance(self._loaded, Whisper) else (self._ctc, excerpts)
            )
            # At a usual level: Whisper takes very quiet speech for silence.
            levelled: list[Any] = [source[i] / (2 * float(np.abs(excerpts[i]).max())) for i in audible]
            heard |= zip(audible, recognise(levelled), strict=True)
        in_order, texts, spoken = iter(heard.values()), [], [Counter(state) for state in states]
        for pieces, languages in zip(batch.recordings, spoken, strict=True):
            texts.append(bytearray())
            for piece, (text, language) in zip(pieces, in_order, strict=False):
                texts[-1] += f"{text} ".encode()
                languages[language] += len(piece.samples) * bool(text or language)
        return {"text": Ragged.from_arrays([np.frombuffer(text, np.uint8) for text in texts])}, spoken

    def check(self, features: Arrays, state: Counter[str]) -> None:
        if 2 * state[""] < state.total():
            language = max(filter(None, state), key=state.__getitem__)
            raise ItemError("other language", f'the recogniser takes it for "{language}", not "{self.language}"')
        if not re.search(r"\w", features["text"].tobytes().decode()):
            raise ItemError("no speech", "the recogniser heard only silence, noise or music")

    def _ctc(self, excerpts: Sequence[Samples]) -> list[_Heard]:
        model, processor = self._loaded
        texts = []
        # Models that normalise over time take no mask, so padding would change what they hear.
        fitting = max(
            1, budget(self.device) // 2 // (_CTC_VALUES_PER_SAMPLE * self.dtype.itemsize * max(map(len, excerpts)))
        )
        size = fitting if processor.feature_extractor.return_attention_mask else 1
        for first in range(0, len(excerpts), size):
            inputs = processor(
                audio=list(excerpts[first : first + size]), sampling_rate=_RATE, padding=True, return_tensors="pt"
            )
            inputs = {
                n: upload(t, self.device, self.dtype if t.is_floating_point() else None) for n, t in inputs.items()
            }
            confidence, tokens = model(**inputs).logits.float().softmax(-1).max(-1)
            spoken = tokens != model.config.pad_token_id
            sure = ((confidence * spoken).sum(1) > 0.75 * spoken.sum(1)).tolist()
            texts += [text * keep for text, keep in zip(processor.batch_decode(tokens.cpu()), sure, strict=True)]
        return list(map(_Heard, texts))

    def _whisper(self, excerpts: Sequence[Tensor]) -> list[_Heard]:
        model = self._loaded
        encoded = joined(
            model.encode, Ragged.from_list(excerpts).padded(), size=1, row_bytes=30 * model.bytes_per_second
        )
        longest = [10 + _MAX_TOKENS_PER_SECOND * len(samples) // _RATE for samples in excerpts]
        found = self._decoded(encoded, longest)
        # A strong accent can get "(speaking in foreign language)" in place of its words.
        if again := [i for i, own in enumerate(found) if not _spoken(own.text) and _NOTE_ON_SPEECH.search(own.text)]:
            notes = [token for token, spelling in model.spellings.items() if _OPENS_NOTE.search(spelling)]
            worded = self._decoded(encoded[upload(again, self.device)], [longest[i] for i in again], notes)
            for index, own in zip(again, worded, strict=True):
                found[index] = own
        return [own._replace(text=_spoken(own.text)) for own in found]

    def _decoded(self, encoded: Tensor, longest: Sequence[int], never_first: Sequence[int] = ()) -> list[_Heard]:
        """Greedy decoding, keeping only text that Whisper itself takes for speech."""
        try:
            prompt = (model := self._loaded).prompt(self.language)
        except KeyError as error:
            raise InputError(
                f'"{self.model}" has no token {error}. Does it know the language "{self.language}"?'
            ) from None
        end, no_speech, count = model.end, prompt[-1] - 1, len(longest)
        limits, stride = upload(longest, self.device), 8 if self.device.type == "cuda" else 1
        tokens = limits.new_full((count, max(longest)), end)
        active, total = torch.arange(count, device=self.device), self._here.new_zeros(count)
        latest, memory, done = upload(prompt, self.device).expand(count, -1), Memory(), limits < 0
        for step in range(tokens.shape[1]):
            logits = model.decode(latest, encoded, memory)
            # Notes such as "[music]" are left possible: forbidding them makes Whisper invent words instead.
            scores = logits[:, -1, : end + 1].log_softmax(-1)
            if not step:
                opening = logits[:, 0].log_softmax(-1)[:, end:]  # of the special tokens
                if never_first:
                    scores.index_fill_(1, upload(never_first, self.device), -torch.inf)
            score, best = scores.max(-1)
            tokens[active, step] = best.masked_fill(done, end)
            total[active] += score * ~done
            done = done | (best == end) | (step + 1 >= limits[active])
            if (step + 1) % stride == 0:  # seeing who has finished waits for a GPU
                if not len(going := (~done).nonzero()[:, 0]):
                    break
                if len(going) <= 0.75 * len(active):  # dropping finished excerpts copies the memory
                    for name, seen in memory.items():
                        memory[name] = [part[going] for part in seen]
                    encoded, active, best, done = encoded[going], active[going], best[going], done[going]
            latest = best[:, None]
        # An English-only model lists the languages' tokens too, but has none in its prompt.
        languages = {n[2:-2]: token for n, token in model.special.items() if re.fullmatch(r"<\|[a-z]{2,3}\|>", n)}
        languages = languages if languages.get(self.language) in prompt else {}
        found = []
        for (likelihood, *first), own in zip(
            torch.column_stack([total, opening]).tolist(), tokens.tolist(), strict=True
        ):
            mean = likelihood / (1 + sum(token != end for token in own))
            if first[no_speech - end] > _MOST_SILENT:
                found.append(_Heard(""))
            elif other := other_language({n: first[t - end] for n, t in languages.items()}, self.language, likelihood):
                found.append(_Heard("", other))
            else:
                found.append(_Heard(model.text(own) * (mean > _LEAST_SURE)))
        return found


def other_language(scores: Mapping[str, float], expected: str, transcript: float) -> str:
    """The language that was spoken if it is clearly not the expected one, from Whisper's log score for each.

    Whisper often prefers a strongly accented speaker's first language, but seldom by much, and is then still fairly
    sure of an English transcript. So the `transcript`'s log probability counts too, which tells more the longer it is.
    """
    if not scores or (best := max(scores, key=scores.__getitem__)) == expected:
        return ""
    doubt = np.logaddexp.reduce(list(scores.values())) - scores[expected]
    if expected == "en":
        return best * bool(doubt - _TRANSCRIPT_WEIGHT * transcript > _MOST_DOUBT_OF_ENGLISH)
    return best * bool(doubt > _MOST_DOUBT)


def _spoken(text: str) -> str:
    """Without notes on other sounds, and without the loops that Whisper can fall into."""
    text = re.sub(r"\[[^]]*(\]|$)|\([^)]*(\)|$)|\*[^*]*(\*|$)|[♪♫][^♪♫]*([♪♫]|$)", " ", text)
    return re.sub(r"(\b\w.{0,80}?)\1{3,}", r"\1", text).strip()
