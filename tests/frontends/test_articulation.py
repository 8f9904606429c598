import numpy as np
import pytest
import torch
from scipy import ndimage
from support import features, read_csv, read_pictures, records, write_records, write_video

from accent_torch.data.manifest import Row, read_manifest
from accent_torch.errors import Failure
from accent_torch.frontends import MouthFeatures
from accent_torch.ops.articulation import Articulation, coarse, deformations, extended


def reasons(rows, frame_rate=25, mesh_interval=1, **resources):
    found = features(MouthFeatures(frame_rate, mesh_interval=mesh_interval), rows, num_workers=1, **resources)
    return [result.reason if isinstance(result, Failure) else "ok" for result in found]


def grainy(pictures, sigma):
    noise = np.random.default_rng(0).standard_normal((len(pictures), *pictures[0].shape[:2], 1), np.float32)
    return (np.array(pictures) + sigma * noise).clip(0, 255).astype(np.uint8)


def test_a_shift_a_zoom_a_turn_and_the_light_are_explained_and_a_change_of_shape_is_not():
    y, x = np.mgrid[:64, :64] - 31.5

    def mouth(x, y, gap=3.0):
        return 0.6 - 0.4 * np.exp(-((x / 16) ** 2) - (y / gap) ** 2) - 0.2 * np.exp(-((y + 22) ** 2 + x**2) / 60)

    moved = [mouth(x + 0.5, y - 0.5), mouth(1.03 * x, 1.03 * y), mouth(x + 0.04 * y, y - 0.04 * x), 0.7 * mouth(x, y)]
    now, before = (
        coarse(torch.tensor(np.array(part)).float()) for part in ([*moved, mouth(x, y, 4)], [mouth(x, y)] * 5)
    )
    *rigid, opening = deformations(now, before)[:, :-1].norm(dim=1)
    assert max(rigid) < opening / 10


def test_the_measures_do_not_depend_on_the_pieces_or_on_other_clips():
    random = np.random.default_rng(0)
    found, times = torch.tensor(random.normal(size=(90, 257))).float(), random.uniform(0.01, 0.2, 90).cumsum()
    clips = [Articulation()] * 2
    for other, own in zip(*(np.split(np.arange(90), at) for at in ([0, 7, 7, 8, 80], [1, 1, 2, 10, 50])), strict=True):
        clips = extended(clips, torch.cat([9 * found[other], found[own]]), [times[other], times[own]])
    ((whole,),) = (own.measures for own in extended([Articulation()], found, [times]))
    np.testing.assert_allclose(np.concatenate(clips[1].measures), whole, atol=1e-4)
    lags = [found[(times > now - 0.275) & (times <= now), :-1].sum(0) for now in times]
    np.testing.assert_allclose(whole[:, 1], torch.stack(lags).square().mean(1), atol=1e-4)


@pytest.mark.parametrize("frame_rate", [15, 25])
def test_a_still_cartoon_is_refused_with_landmarks_and_cropped_to_the_mouth(corpus, tmp_path, frame_rate):
    source = records(corpus)[0]
    pictures, lines = read_pictures(source["path"]), read_csv(source["landmarks"])
    x, y = (round(float(lines[30][name])) for name in ("x_62", "y_62"))
    points = write_records(tmp_path / "still.csv", [lines[30] | {"frame": n + 1} for n in range(50)])
    rows = []
    for name, own, landmarks in (("still", [pictures[30]] * 50, points), ("speech", pictures, source["landmarks"])):
        own = grainy(own, 8)
        rows.append(Row("", str(write_video(tmp_path / f"{name}.mp4", own, crf=23)), landmarks=str(landmarks)))
        cropped = write_video(tmp_path / f"{name}-mouth.mp4", own[:, y - 30 : y + 30, x - 30 : x + 30], crf=23)
        rows.append(Row("", str(cropped), mouth_only=True))
    assert reasons(rows, frame_rate) == reasons(rows, frame_rate, batch_mb=1) == ["not speaking"] * 2 + ["ok"] * 2


def test_a_real_face_that_is_still_silent_or_covered_is_refused(real_data, tmp_path):
    face = np.array(read_pictures(real_data / "grid/s2/bbas2a.mp4"))
    mouth = features(MouthFeatures(25), [Row("", str(real_data / "grid/s2/bbas2a.mp4"), end=1)], ["landmarks"])
    x, y = mouth[0]["landmarks"][-1, 13, :2].astype(int)
    covered = face[15:55].copy()
    for n, picture in enumerate(covered):
        left, top = x - 40 + round(6 * np.sin(n / 3)), y - 24 + round(5 * np.cos(n / 2))
        picture[top : top + 52, left : left + 80] = 200, 150, 120
    zooms = [1 - n / 400 for n in range(32)]
    zoomed = [ndimage.affine_transform(face[30, ..., 1], [z, z], 160 * (1 - z), order=1) for z in zooms]
    clips = {
        "grain": (grainy([face[30]] * 32, 15), "not speaking"),
        "zoom": (zoomed, "not speaking"),
        "listening": ([*face[:62:-1], *face[63:]] * 2, "not speaking"),
        "covered": (covered, "mouth hidden"),
        "dim and noisy": (grainy(face[15:55] / 3, 4), "ok"),
    }
    rows = [Row("", str(write_video(tmp_path / f"{name}.mp4", own, crf=23))) for name, (own, _) in clips.items()]
    assert reasons(rows) == reasons(rows, 15, mesh_interval=8) == [reason for _, reason in clips.values()]


def test_single_words_are_speech(real_data):
    assert set(reasons(read_manifest(real_data / "grid/last-word.csv")[::6], 15, mesh_interval=8)) == {"ok"}
