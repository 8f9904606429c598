import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import LinearNDInterpolator
from scipy.ndimage import map_coordinates
from scipy.spatial import Delaunay
from scipy.spatial.transform import Rotation

from accent_torch.ops.pose import fit_rotation
from accent_torch.ops.warp import box_map, piecewise_affine_map, sample


@given(st.integers(0, 10_000))
def test_map_equals_scipys_barycentric_interpolation(seed):
    random = np.random.default_rng(seed)
    target = np.vstack([random.uniform(0, 30, (12, 2)), [[-20, -20], [60, -20], [-20, 60], [60, 60]]])
    target[:3] = target[:3].round()  # corners and edges that pass exactly through pixels
    source, mesh = 1.5 * target + random.normal(0, 1, target.shape), Delaunay(target)
    tensors = (torch.tensor(points).float()[None] for points in (source, target))
    result = piecewise_affine_map(*tensors, torch.tensor(mesh.simplices).long(), (24, 30))[0]
    np.testing.assert_allclose(
        result, LinearNDInterpolator(mesh, source)(*np.meshgrid(range(30), range(24))), atol=0.03
    )


def test_sampling_equals_scipy(device):
    image, maps = torch.rand(1, 1, 20, 30), torch.rand(1, 5, 6, 2) * 19
    expected = map_coordinates(image[0, 0], [maps[0, ..., 1], maps[0, ..., 0]], order=1)
    result = sample(image.to(device), maps.to(device), torch.ones(1, device=device))
    np.testing.assert_allclose(result[0, 0].cpu(), expected, atol=1e-5)


def test_a_large_face_is_low_passed_and_keeps_its_place():
    stripes, ramp = (torch.arange(256) % 2).float(), torch.arange(256).float()
    image = torch.stack([stripes, ramp])[None, :, None].expand(1, 2, 256, 256)
    maps = box_map(torch.tensor([[128.0, 128, 128, 0]]), 32)
    result = sample(image, maps, torch.tensor([4.0]))[0]
    torch.testing.assert_close(result[0], torch.full((32, 32), 0.5))
    torch.testing.assert_close(result[1], maps[0, ..., 0])


@given(st.integers(0, 10_000))
def test_rotation_equals_scipy(seed):
    random = np.random.default_rng(seed)
    template, points = random.normal(size=(2, 13, 3))
    expected = Rotation.align_vectors(template - template.mean(0), points - points.mean(0))[0].as_matrix().T
    np.testing.assert_allclose(fit_rotation(torch.tensor(points)[None], torch.tensor(template))[0], expected, atol=1e-8)


def test_sampling_repeats_the_border_and_does_not_depend_on_the_rest_of_the_batch(device):
    images = torch.randint(256, (3, 1, 61, 83), dtype=torch.uint8, device=device)
    boxes = torch.tensor([[10.0, 12, 30, 0.3], [70, 50, 40, -1], [-90, 300, 20, 0], [40, 30, 50, 2]], device=device)
    maps, index = box_map(boxes, 16), torch.tensor([2, 0, 0, 1], device=device)
    step = boxes.new_tensor([1, 1, 1, 3])
    together = sample(images, maps, step, index)
    for row in range(4):
        assert sample(images[index[row], None], maps[row, None], step[row, None]).equal(together[row, None])
    for image, places, found in zip(images[index[:3], 0].float().cpu(), maps.cpu(), together[:, 0].cpu(), strict=False):
        expected = map_coordinates(image, [places[..., 1], places[..., 0]], order=1, mode="nearest")
        np.testing.assert_allclose(found, expected, atol=0.01)


def test_images_that_share_a_map_are_sampled_as_each_alone(device):
    images = torch.randint(256, (4, 2, 61, 83), dtype=torch.uint8, device=device)
    maps = box_map(torch.tensor([[10.0, 12, 30, 0.3], [40, 30, 50, 2]], device=device), 16)
    step, index = maps.new_tensor([1, 3]), torch.tensor([[3, 0, 1], [2, 2, 0]], device=device)
    alone = torch.cat([sample(images, maps, step, column) for column in index.T], 1)
    torch.testing.assert_close(sample(images, maps, step, index), alone)
