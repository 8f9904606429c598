from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from scipy.ndimage import map_coordinates
from skimage.transform import estimate_transform
from support import features, read_csv, read_pictures, records, run, write_records, write_video

from accent_torch.data.manifest import Row, read_manifest
from accent_torch.errors import Failure
from accent_torch.formats.landmarks import read_landmarks
from accent_torch.frontends import MouthFeatures
from accent_torch.media.constant_rate import ConstantRateReader
from accent_torch.ops.steady_crop import bridged, crop_to_picture, steady_boxes


def chosen_by_ffmpeg(path, rate):
    """The brightness of each frame that comes out of the fps filter."""
    with av.open(str(path)) as container:
        graph, found = av.filter.Graph(), []
        source = graph.add_buffer(template=container.streams.video[0])
        graph.link_nodes(source, graph.add("fps", f"{rate}:start_time=0"), graph.add("buffersink")).configure()
        for frame in [*container.decode(video=0), None]:
            graph.push(frame)
        with pytest.raises(av.EOFError):
            while True:
                found.append(graph.pull().to_ndarray()[0, 0])
    return found


@pytest.mark.parametrize("own_rate", [10, 25, 29.97, 30, 50, 60, "variable"])
@pytest.mark.parametrize("rate", [25, Fraction(30000, 1001)])
def test_frames_are_those_of_ffmpegs_fps_filter(own_rate, rate, tmp_path):
    gaps = np.random.default_rng(0).uniform(0.005, 0.15, 60) if own_rate == "variable" else np.full(60, 1 / own_rate)
    greys = [*range(0, 250, 5), *[250] * 10]  # it ends on repeats
    path = write_video(tmp_path / "a.mp4", [np.full((16, 16), g, np.uint8) for g in greys], gaps.cumsum() - gaps[0])
    pieces = ConstantRateReader(float(rate), piece_bytes=1)(Row("", str(path)))
    found, expected = np.concatenate([piece.luma[:, 0, 0] for piece in pieces]), chosen_by_ffmpeg(path, rate)
    assert abs(len(found) - len(expected)) <= 1  # the filter is not told how long the last frame lasts
    np.testing.assert_allclose(found[: len(expected)].astype(int), expected[: len(found)], atol=2)
    with av.open(str(path)) as container:
        assert abs(len(found) - container.duration / av.time_base * rate) <= 0.51


def test_a_span_has_a_frame_for_every_40_ms(corpus):
    (piece,) = ConstantRateReader(25)(read_manifest(corpus)[0]._replace(start=1.0, end=2.0))
    np.testing.assert_allclose(piece.times, 1 + np.arange(25) / 25)


def test_gaps_are_interpolated_and_ends_are_held():
    points = torch.tensor([torch.nan, 1, torch.nan, torch.nan, 7, torch.nan])[:, None, None].expand(-1, 68, 2)
    assert bridged(points)[:, 0, 0].tolist() == pytest.approx([1, 1, 3, 5, 7, 7])


def test_a_box_is_scikit_images_similarity_to_the_mean_face_and_is_not_averaged_across_a_cut(corpus):
    face = read_landmarks((row := read_manifest(corpus)[0]).locate(row.landmarks)).points[0]
    shots = np.stack([face, 2 * face[:, ::-1] * np.float32([1, -1]) + 300])
    boxes = steady_boxes(torch.tensor(shots).repeat_interleave(3, 0), torch.arange(6) == 3, 25)
    mean_face = np.array([[102.07, 94.27], [156.36, 93.58], [129.0, 135.9], [129.31, 157.82]])  # Auto-AVSR's
    for points, matrix in zip(shots, crop_to_picture(boxes[2:4], 96).numpy(), strict=True):
        parts = np.stack([points[part].mean(0) for part in np.s_[36:42, 42:48, 31:36, 48:68]])
        similarity = estimate_transform("similarity", mean_face, parts)
        np.testing.assert_allclose(matrix[:2].T, similarity.params[:2, :2], atol=0.015 * similarity.scale)
        np.testing.assert_allclose([47.5, 47.5, 1] @ matrix, parts[-1], atol=1e-3)


@pytest.fixture(scope="module")
def written(corpus, tmp_path_factory):
    folder, (row, other) = tmp_path_factory.mktemp("mouths"), records(corpus)[:2]
    lines = read_csv(row["landmarks"])
    gap = write_records(folder / "gap.csv", lines[:30] + lines[33:])
    rows = [row | {"id": name} for name in ("a", "A", "a.mp4/b", "../../up", "=~/x:y", "é" * 5000)]
    rows += [row | {"id": "gap", "landmarks": gap}, other | {"id": "span", "start": 1, "end": 2}]
    rows.append(row | {"id": "lost", "path": "nowhere.mp4"})
    assert run("mouths", data_manifest=write_records(folder / "m.csv", rows), out=folder / "out") == 0
    return folder / "out"


def test_every_row_has_its_own_files_inside_the_folder_or_a_reason(written):
    rows = read_csv(written / "manifest.csv")
    assert [(row["id"], row["reason"]) for row in read_csv(written / "failed.csv")] == [("lost", "missing file")]
    files = {(written / row[kind]).resolve() for row in rows for kind in ("path", "landmarks")}
    assert files == {file for file in (written / "videos").resolve().rglob("*") if file.is_file()}
    assert len({str(file).casefold() for file in files}) == 16
    assert [len(read_pictures(written / row["path"])) for row in rows] == [int(row["frames"]) for row in rows]
    assert rows[-1]["frames"] == "25" and rows[-2]["note"].startswith("3 of ")
    assert [line["success"] for line in read_csv(written / rows[-2]["landmarks"])][29:34] == [*"10001"]


def test_the_landmark_file_leads_back_to_the_sources_points_and_pixels(written, corpus):
    source, lines = records(corpus)[0], read_csv(written / "videos/a.landmarks.csv")
    names = [[f"source_{axis}_{term}" for axis in "xy"] for term in ("per_x", "per_y", "offset")]
    matrices = np.array([[[float(line[name]) for name in pair] for pair in names] for line in lines])
    points = read_landmarks(written / "videos/a.landmarks.csv").points
    given = read_landmarks(corpus.parent / source["landmarks"]).points
    np.testing.assert_allclose(points @ matrices[:, :2] + matrices[:, 2:], given, atol=0.02)
    assert np.abs(points[:, 48:].mean(1) - 47.5).max() < 1.5  # although the head sways
    x, y = (np.stack([*np.mgrid[:96, :96][::-1], np.ones((96, 96))], -1) @ matrices[30]).transpose(2, 0, 1)
    expected = map_coordinates(read_pictures(source["path"])[30][..., 1].astype(float), [y, x], order=1, mode="nearest")
    assert np.abs(read_pictures(written / "videos/a.mp4")[30][..., 1] - expected).mean() < 1.5


def test_the_manifest_can_be_read_with_and_without_mouth_only(written):
    row = read_manifest(written / "manifest.csv")[0]
    found = features(MouthFeatures(25), [row, row._replace(mouth_only=True)], ["dct"], num_workers=1)
    assert row.label and not any(isinstance(result, Failure) for result in found)


def test_pieces_and_batches_do_not_change_a_video_of_an_odd_size(corpus, tmp_path):
    for megabytes in (1, 1000):
        options = {"size": 301, "frame_rate": 20, "data_batch_mb": megabytes, "out": tmp_path / str(megabytes)}
        assert run("mouths", data_manifest=write_records(tmp_path / "m.csv", records(corpus)[:1]), **options) == 0
    small, large = (next((tmp_path / name).rglob("*.mp4")) for name in ("1", "1000"))
    np.testing.assert_array_equal(read_pictures(small), read_pictures(large))
    with av.open(str(small)) as container:
        assert (next(container.decode(video=0)).width, container.streams.video[0].average_rate) == (301, 20)


@pytest.mark.parametrize("option", [{"size": 5000}, {"frame_rate": 0}, {"data_mouth_only": True}, {"config": "visual"}])
def test_options_that_cannot_act_are_refused(corpus, tmp_path, option):
    assert run("mouths", data_manifest=corpus, out=tmp_path / "out", **option) == 1
    assert not (tmp_path / "out").exists()


def test_a_silent_face_that_moves_about_gives_a_steady_video_in_colour(real_data, tmp_path):
    face = read_pictures(real_data / "grid/s2/bbas2a.mp4")[2]
    shaken = [np.roll(face, shift, (0, 1)) for shift in np.random.default_rng(0).integers(-6, 7, (16, 2))]
    assert run("mouths", write_video(tmp_path / "a.mp4", shaken), out=tmp_path / "out") == 0
    pictures = np.array(read_pictures(next((tmp_path / "out").rglob("*.mp4"))), float)
    assert pictures.shape == (16, 96, 96, 3) and pictures[..., 0].mean() > pictures[..., 2].mean() + 20
    assert pictures.std(0).mean() < np.abs(np.diff(pictures, axis=1)).mean()  # less than a shift of one pixel
