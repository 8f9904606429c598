"""PyNvVideoCodec needs a GPU, so FFmpeg stands in for it here, behind the calls that the package makes."""

import sys
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
from support import assert_same, features, write_video

from accent_torch.data.manifest import Row
from accent_torch.errors import InputError, ItemError
from accent_torch.extraction import frontend_pass
from accent_torch.frontends import MouthFeatures
from accent_torch.media.nvdec import THREADS_VARIABLE, GPUDecoder, gpu_decoders
from accent_torch.media.video import VideoReader

READER = VideoReader(15, False, piece_bytes=1)


class Library:
    def __init__(self, fails_at=None):
        self.decoded, self.created, self.fails_at = 0, 0, fails_at

    def CreateDemuxer(self, filename):
        class Demuxer:
            def GetNvCodecId(self):
                return "H264"

            def __iter__(self):
                with av.open(filename) as container:
                    yield from container.demux(video=0)

        return Demuxer()

    def CreateDecoder(self, gpuid, codec, usedevicememory):
        self.created += 1
        surface = torch.zeros(72, 64, dtype=torch.uint8)  # used again for every frame, as a decoder's are

        def decode(packet):
            for frame in packet.decode():
                if self.decoded == self.fails_at:
                    raise RuntimeError("no surface")
                self.decoded += 1
                yield surface.copy_(torch.from_numpy(frame.to_ndarray(format="nv12")))

        return SimpleNamespace(Decode=decode)


def clip(path, **options):
    return Row(
        "",
        str(
            write_video(path, list(np.random.default_rng(0).integers(256, size=(30, 48, 64, 3), dtype="u1")), **options)
        ),
    )


def pieces(row, library):
    decoder = GPUDecoder(READER, 60, library, torch.device("cpu"))
    try:
        return list(decoder.read(row))
    finally:
        decoder.close()


def assert_as_ffmpeg(found, row):
    for piece, expected in zip(found, READER(row), strict=True):
        np.testing.assert_array_equal(piece.luma, expected.luma)
        np.testing.assert_array_equal(piece.chroma, expected.chroma)
        np.testing.assert_allclose(piece.times, expected.times)


def test_frames_are_those_of_ffmpeg_and_stay_tensors(tmp_path):
    row = clip(tmp_path / "a.mp4", times=[0.2 + n / 25 + n // 9 / 10 for n in range(30)])._replace(start=0.1, end=1.3)
    found = pieces(row, Library())
    assert [type(piece.luma) for piece in found] == [torch.Tensor] * 2
    assert_as_ffmpeg(found, row)


@pytest.mark.parametrize("options", [{"rotation": 90}, {"full_range": True}, {"codec": "mpeg4"}])
def test_other_video_goes_to_the_process(tmp_path, options):
    row, library = clip(tmp_path / "a.mp4", **options), Library()
    assert_as_ffmpeg(pieces(row, library), row)
    assert library.decoded == 0


def test_a_failure_at_the_start_falls_back_and_a_later_one_fails_the_row(tmp_path, monkeypatch):
    monkeypatch.setattr("accent_torch.media.nvdec._GROUP", 4)
    row = clip(tmp_path / "a.mp4")
    with pytest.warns(UserWarning, match="no surface"):
        assert_as_ffmpeg(pieces(row, Library(fails_at=0)), row)
    with pytest.raises(ItemError, match="GPU decoder failed"):
        pieces(row, Library(fails_at=25))


def test_a_decoder_is_used_again_unless_it_was_left_in_the_middle_of_a_file(tmp_path):
    row, library = clip(tmp_path / "a.mp4"), Library()
    decoder = GPUDecoder(READER, 60, library, torch.device("cpu"))
    for own, created in ((row, 1), (row, 1), (row._replace(end=0.5), 1), (row, 2)):
        assert_as_ffmpeg(list(decoder.read(own)), own)
        assert library.created == created


def test_it_works_beside_the_processes(tmp_path, monkeypatch):
    monkeypatch.setattr(MouthFeatures, "check", lambda *_: None)  # the clips show no speech
    rows = [clip(tmp_path / f"{crf}.mp4", crf=crf)._replace(mouth_only=True) for crf in (10, 20)]
    expected, library = features(MouthFeatures(), rows, ["dct"], num_workers=1), Library()
    monkeypatch.setattr(frontend_pass, "gpu_decoders", lambda *given: [GPUDecoder(*given[:2], library, given[2])])
    for found, wanted in zip(features(MouthFeatures(), rows, ["dct"], num_workers=1), expected, strict=True):
        assert_same(found, wanted)
    assert library.decoded == 30  # one of the two clips


def test_it_is_used_only_on_request(monkeypatch):
    gpu = torch.device("cuda")
    monkeypatch.setitem(sys.modules, "PyNvVideoCodec", Library())
    monkeypatch.delenv(THREADS_VARIABLE, raising=False)
    assert gpu_decoders(READER, 60, gpu) == []
    monkeypatch.setenv(THREADS_VARIABLE, "3")
    assert [len(gpu_decoders(READER, 60, device)) for device in (gpu, torch.device("cpu"))] == [3, 0]
    monkeypatch.setitem(sys.modules, "PyNvVideoCodec", None)
    with pytest.raises(InputError, match="does not load"):
        gpu_decoders(READER, 60, gpu)
    monkeypatch.setenv(THREADS_VARIABLE, "yes")
    with pytest.raises(InputError, match="number of decoding threads"):
        gpu_decoders(READER, 60, gpu)
