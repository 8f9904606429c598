import os
import subprocess
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from support import assert_same, features, read_pictures, write_video

from accent_torch.data.manifest import Row, read_manifest
from accent_torch.errors import InputError
from accent_torch.frontends import MouthFeatures
from accent_torch.media.video import VideoReader
from accent_torch.networks import face_weights
from accent_torch.networks.faces import FaceMesh, Frames
from accent_torch.networks.tracker import follow
from accent_torch.ops.mouth_roi import MouthROI
from accent_torch.ragged import Ragged

EVERYTHING = ["dct", "dwt", "hog", "difference", "landmarks"]
dense_and_sparse = pytest.mark.parametrize("mesh_interval", [1, 8])


def track(path, mesh_interval=1, **row):
    frontend = MouthFeatures(25, mesh_interval=mesh_interval)
    return features(frontend, [Row("", str(path), **row)], ["roi", "landmarks", "dct"])[0]


def resized(picture, height, width):
    tensor = torch.tensor(picture).permute(2, 0, 1)[None]
    return F.interpolate(tensor, (height, width), mode="bicubic", antialias=True)[0].permute(1, 2, 0).numpy()


@pytest.fixture(scope="module")
def face(real_data):
    return read_pictures(real_data / "grid/s1/bbaf2n.mp4")[24:56]


@pytest.fixture(scope="module")
def plain(face, tmp_path_factory):
    return track(write_video(tmp_path_factory.mktemp("plain") / "a.mp4", face))


def test_batched_equals_one_at_a_time_and_in_pieces(corpus, device, monkeypatch):
    rows, frontend = read_manifest(corpus)[:3], MouthFeatures().to(device)
    together = features(frontend, rows, EVERYTHING, batch_mb=1000)
    monkeypatch.setattr(frontend, "reader", lambda: VideoReader(15, True, piece_bytes=1))
    for row, expected in zip(rows, together, strict=True):
        assert_same(features(frontend, [row], EVERYTHING, batch_mb=1)[0], expected)


@dense_and_sparse
def test_tracking_in_pieces_equals_tracking_the_whole(real_data, device, monkeypatch, mesh_interval):
    rows = [Row("", str(real_data / f"grid/{name}.mp4")) for name in ("s1/bbaf2n", "s30/bbac3n")]
    frontend = MouthFeatures(mesh_interval=mesh_interval).to(device)
    together = features(frontend, rows, ["dct", "landmarks"], batch_mb=1000)
    monkeypatch.setattr(frontend, "reader", lambda: VideoReader(15, True, piece_bytes=1))
    for found, expected in zip(features(frontend, rows, ["dct", "landmarks"], batch_mb=1), together, strict=True):
        assert_same(found, expected, 2e-3)


def test_frames_that_share_a_box_get_the_points_of_each_alone(real_data, device):
    piece = next(VideoReader(15, False)(Row("", str(real_data / "grid/s1/bbaf2n.mp4"))))
    frames = Frames(*(torch.tensor(planes, device=device) for planes in (piece.luma, piece.chroma)))
    mesh = FaceMesh(face_weights.face_weights()[1]).to(device)
    boxes = torch.tensor([[160.0, 170, 210, 0], [155, 175, 200, 0.1]])
    shared = mesh(frames, torch.tensor([[9, 20, -1], [3, 4, 30]]), boxes)
    alone = mesh(frames, torch.tensor([9, 20, 3, 4, 30]), boxes[[0, 0, 1, 1, 1]])
    torch.testing.assert_close(shared, alone, atol=0.01, rtol=0)


def test_silence_is_trimmed_and_differences_are_of_successive_rois(corpus):
    (result,) = features(MouthFeatures(25), read_manifest(corpus)[:1], ["roi", "difference"])
    assert result["frame_time"][0] == pytest.approx(0.2, abs=0.05)  # speech starts at 0.4 s
    np.testing.assert_array_equal(result["time"], result["frame_time"][1:])
    np.testing.assert_allclose(result["difference"], np.diff(result["roi"] / 255, axis=0), atol=1.1 / 255)


def test_rows_missing_from_a_landmark_file_are_gaps(corpus, tmp_path):
    row = read_manifest(corpus)[0]
    lines = row.locate(row.landmarks).read_text().splitlines()
    (tmp_path / "gap.csv").write_text("\n".join(lines[:31] + lines[32:]))  # frame 30 is at 1.2 s
    whole, gap = features(MouthFeatures(25), [row, row._replace(landmarks=str(tmp_path / "gap.csv"))], ["dct"])
    kept = ~np.isin(whole["time"].round(2), [1.2, 1.24])
    assert (~kept).sum() == 2
    np.testing.assert_allclose(gap["dct"], whole["dct"][kept], atol=1e-4)


def test_the_mesh_is_free_of_pose_and_keeps_the_lips(plain):
    points = torch.tensor(plain["landmarks"])
    turned = 2 * points @ torch.tensor(Rotation.from_euler("xyz", [15, 25, -30], degrees=True).as_matrix()).float() + 9
    frontal = MouthROI().meshes(points)[1]
    torch.testing.assert_close(MouthROI().meshes(turned)[1], frontal, atol=0.01, rtol=0)
    assert np.ptp((frontal[:, 15, 1] - frontal[:, 13, 1]).numpy()) > 4  # the lips part and close


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda p: np.rot90(p, -1), {"rotation": 90}),
        (lambda p: p, {"codec": "libx265", "pix_fmt": "yuv420p10le"}),
        (lambda p: p, {"full_range": True}),
        (lambda p: p[:287, :355], {"pix_fmt": "yuv444p"}),
        (lambda p: resized(p, 288, 270), {"aspect": Fraction(4, 3)}),
        (lambda p: np.pad(resized(p, 2160, 2700), ((0, 0), (570, 570), (0, 0))), {}),
        (lambda p: np.pad(p, ((700, 92), (100, 1460), (0, 0))), {}),
    ],
    ids=["rotated", "10-bit HEVC", "full range", "odd size", "non-square pixels", "4K", "small in the frame"],
)
def test_phone_video_gives_the_rois_of_the_plain_clip(face, plain, tmp_path, change, options):
    found = track(write_video(tmp_path / "a.mp4", [change(picture) for picture in face[:8]], **options))
    assert np.abs(found["roi"].astype(float) - plain["roi"][:8]).mean() < 2.5


@dense_and_sparse
def test_a_face_that_leaves_and_returns_leaves_a_gap(face, tmp_path, mesh_interval):
    pictures = [np.full_like(p, 10 * n) if 8 <= n < 16 else p for n, p in enumerate(face)]
    found = track(write_video(tmp_path / "a.mp4", pictures), mesh_interval)
    assert (found["time"] * 25).round().tolist() == [*range(1, 8), *range(17, 32)]


@dense_and_sparse
def test_one_person_is_followed_also_while_away(face, real_data, tmp_path, mesh_interval):
    other = [
        np.pad(resized(p, 216, 270), ((36, 36), (0, 0), (0, 0)))
        for p in read_pictures(real_data / "grid/s30/bbac3n.mp4")
    ]
    pictures = [np.hstack([other[n], p * (not 8 <= n < 24)]) for n, p in enumerate(face)]
    found = track(write_video(tmp_path / "a.mp4", pictures), mesh_interval)
    assert (found["frame_time"] * 25).round().tolist() == [*range(8), *range(24, 32)]
    assert found["landmarks"][..., 0].min() > 270


def test_between_meshes_the_points_follow_a_shaking_head(face, tmp_path, monkeypatch):
    shifts = np.random.default_rng(0).integers(-3, 4, (24, 2))
    path = write_video(tmp_path / "a.mp4", [np.roll(p, s, (1, 0)) for p, s in zip(face, shifts, strict=False)])
    dense, meshed, mesh = track(path), [], FaceMesh.forward
    monkeypatch.setattr(FaceMesh, "forward", lambda *given: meshed.append(len(found := mesh(*given))) or found)
    nose = np.s_[:, [1, 6, 168], :2]
    assert np.linalg.norm(track(path, 8)["landmarks"][nose] - dense["landmarks"][nose], axis=2).mean() < 0.8
    assert sum(meshed) <= 9


def test_only_tracked_rows_are_stored_by_the_mesh_interval():
    dense, sparse = MouthFeatures(), MouthFeatures(mesh_interval=4)
    assert dense.fingerprint() == sparse.fingerprint()
    assert dense.inputs(Row("", ""), None) == {"tracker": 2} != sparse.inputs(Row("", ""), None)
    with pytest.raises(InputError, match="1, 2, 4 or 8"):
        MouthFeatures(mesh_interval=3)


def test_following_prefers_continuity_to_size():
    gone, left, right = [torch.nan] * 4, [100, 100, 80, 0], [300, 100, 70, 0]
    keys = [[right, left], [[300, 100, 120, 0], left], [right, gone], [gone, gone], [[90, 300, 80, 0], right]]
    chosen, _ = follow(Ragged.from_list([torch.tensor([[*faces, gone, gone] for faces in keys])]))
    assert chosen[:, 0].nan_to_num(-1).tolist() == [100, 100, -1, -1, 90]


def test_a_mouth_cut_by_the_edge_is_not_passed_on(face, plain, tmp_path):
    edge = int(plain["landmarks"][0, 17, 1]) // 2 * 2  # the bottom of the lower lip
    assert track(write_video(tmp_path / "a.mp4", [p[:edge] for p in face[:8]])).reason == "mouth not in view"


def test_video_cropped_to_the_mouth_works_by_the_option_that_the_message_names(plain, tmp_path):
    path = write_video(tmp_path / "a.mp4", list(plain["roi"]))
    assert "--data.mouth_only" in track(path).detail
    assert np.abs(track(path, mouth_only=True)["roi"][0].astype(float) - plain["roi"][0]).mean() < 2


def test_a_folder_with_other_weights_is_refused(tmp_path, monkeypatch):
    for name in face_weights.HASHES:
        (tmp_path / name).write_text("something else")
    monkeypatch.setenv(face_weights.FOLDER_VARIABLE, str(tmp_path))
    with pytest.raises(InputError, match="does not hold"):
        face_weights.face_weights()


MEDIAPIPE = """
import sys, numpy, mediapipe
mesh, pictures = mediapipe.solutions.face_mesh.FaceMesh(), numpy.load(sys.argv[1])
points = [[(p.x, p.y) for p in mesh.process(picture).multi_face_landmarks[0].landmark] for picture in pictures]
numpy.save(sys.argv[1], numpy.array(points) * pictures.shape[2:0:-1])
"""


@pytest.mark.skipif("ACCENT_TORCH_MEDIAPIPE_PYTHON" not in os.environ, reason="no Python with MediaPipe is named")
@pytest.mark.parametrize("name", ["grid/s2/bbas2a.mp4", "grid/s30/bbac3n.mp4", "grid/s34/bbai4s.mp4"])
def test_points_are_within_a_hundredth_of_the_eye_distance_of_mediapipes(real_data, tmp_path, name):
    np.save(tmp_path / "a.npy", read_pictures(real_data / name))
    subprocess.run([os.environ["ACCENT_TORCH_MEDIAPIPE_PYTHON"], "-c", MEDIAPIPE, tmp_path / "a.npy"], check=True)
    found = track(real_data / name)
    expected = np.load(tmp_path / "a.npy")[(found["frame_time"] * 25).round().astype(int)]
    eyes = np.linalg.norm(expected[:, 33] - expected[:, 263], axis=1, keepdims=True)
    assert (np.linalg.norm(found["landmarks"][..., :2] - expected, axis=2) / eyes).mean() < 0.01
