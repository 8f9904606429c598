"""Write the corpora that docs/accuracy.md and docs/speed.md derive from a manifest.

clips MANIFEST OUT.csv SECONDS   every whole stretch of that length, as spans
halves MANIFEST OUT.csv WORD     even speakers' speech before that word to train, and the others' from it on to test
noise MANIFEST OUT.csv DECIBELS  copies of the videos beside OUT.csv, with white noise that far below each span's sound
videos MANIFEST OUT.csv COUNT    that many silent 22 s videos beside OUT.csv, each of one speaker's whole videos joined
"""

import sys
from itertools import cycle, islice
from pathlib import Path

import av
import numpy as np
from praatio import textgrid

from accent_torch.data.manifest import read_manifest
from accent_torch.data.splits import deal
from accent_torch.formats.files import write_csv
from accent_torch.media.audio import read_audio
from accent_torch.media.cues import span_seconds

RATE = 16_000


def clips(rows, out, seconds):
    length = float(seconds)
    for row in rows:
        for number in range(int(span_seconds(row) / length)):
            yield row._replace(start=round(number * length, 3), end=round((number + 1) * length, 3))


def halves(rows, out, word):
    for row, hand in zip(rows, deal(rows, 2, 0), strict=True):
        grid = textgrid.openTextgrid(row.alignment, includeEmptyIntervals=False)
        words = next(tier for tier in grid.tiers if "words" in tier.name).entries
        middle = next(entry.start for entry in words if entry.label == word)
        yield row._replace(split="test", start=middle) if hand else row._replace(split="train", end=middle)


def noise(rows, out, decibels):
    random = np.random.default_rng(0)
    for number, row in enumerate(rows):
        sound = np.concatenate(list(read_audio(Path(row.path), RATE)))
        level = sound[round(row.start * RATE) : row.end and round(row.end * RATE)].std() / 10 ** (float(decibels) / 20)
        noisy = (sound + random.normal(0, level, len(sound))).astype(np.float32)
        frame = av.AudioFrame.from_ndarray(noisy[None], "flt", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        path = out.absolute().with_name(f"{out.stem}-{number}.mov")
        with av.open(row.path) as source, av.open(str(path), "w") as target:
            video = target.add_stream_from_template(source.streams.video[0])
            audio = target.add_stream("pcm_f32le", RATE, layout="mono")
            for packet in source.demux(video=0):
                if packet.dts is not None:
                    packet.stream = video
                    target.mux(packet)
            target.mux([*audio.encode(frame), *audio.encode(None)])
        yield row._replace(path=str(path))


def videos(rows, out, count):
    def pictures(paths):
        for path in cycle(paths):
            with av.open(path) as source:
                yield from source.decode(video=0)

    speakers = sorted({row.speaker for row in rows})
    for number in range(int(count)):
        turn, speaker = divmod(number, len(speakers))
        own = [row for row in rows if row.speaker == speakers[speaker]]
        first, path = 3 * turn % len(own), out.absolute().with_name(f"{out.stem}-{number}.mp4")
        with av.open(str(path), "w") as target:
            target.metadata["title"] = path.stem  # a store would compute equal files only once
            video = target.add_stream("libx264", 25, width=640, height=480, bit_rate=1_000_000)
            for step, frame in enumerate(islice(pictures([row.path for row in own[first:] + own[:first]]), 22 * 25)):
                scaled = av.VideoFrame.from_ndarray(frame.to_ndarray(width=640, height=480), "yuv420p")
                scaled.pts = step
                target.mux(video.encode(scaled))
            target.mux(video.encode(None))
        yield own[first]._replace(path=str(path), start=0, end=None, alignment="")


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    derive = {"clips": clips, "halves": halves, "noise": noise, "videos": videos}[sys.argv[1]]
    given = [
        row._replace(path=str(row.locate(row.path)), alignment=row.alignment and str(row.locate(row.alignment)))
        for row in read_manifest(Path(sys.argv[2]))
    ]
    (out := Path(sys.argv[3])).parent.mkdir(parents=True, exist_ok=True)
    columns = ["path", "speaker", "label", "gender", "split", "start", "end", "alignment"]
    write_csv(out, columns, ([getattr(row, name) for name in columns] for row in derive(given, out, sys.argv[4])))
