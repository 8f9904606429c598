import numpy as np
import torch
from scipy import ndimage

from accent_torch.ops.head_motion import head_crops, head_motion, moved_boxes, moved_points


def test_a_known_shift_zoom_and_turn_is_found_in_another_light(device):
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(200, 200)), 6)
    texture = 120 + 25 * texture / texture.std()
    factor, shift = 1.04 * np.exp(0.05j), 3 - 4j
    y, x = np.mgrid[:200, :200]
    source = (x + 1j * y - (100 + 100j) - shift) / factor + (100 + 100j)
    moved = 0.7 * ndimage.map_coordinates(texture, [source.imag, source.real], order=1) + 20
    luma = torch.tensor(np.array([texture, moved, 0 * moved]), device=device).round().byte()
    boxes = torch.tensor([[100.0, 100, 120, 0.3]] * 3)
    crops = head_crops(luma, torch.arange(3), boxes)
    motion, fit = (part.cpu() for part in head_motion(crops[1:], crops[[0, 0]]))

    assert fit[0] > 0.99
    assert abs(fit[1]) < 0.01
    np.testing.assert_allclose(
        moved_boxes(boxes[:1], motion[:1, :4])[0] / torch.tensor([1, 1, 2, 0.01]), [103, 96, 62.4, 35], atol=0.4
    )
    point = 100 + 100j + shift + factor * (20 - 10j)
    found = moved_points(torch.tensor([120.0, 90, 10]).repeat(1, 468, 1), boxes[:1], motion[:1])
    np.testing.assert_allclose(found[0, 0], [point.real, point.imag, 10.4], atol=0.3)


def test_a_dropped_jaw_moves_only_the_points_below_the_lips():
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(128, 128)), 5)
    texture = 120 + 25 * texture / texture.std()
    opened = np.vstack([texture[:86], texture[84:-2]])
    boxes = torch.tensor([[63.5, 63.5, 128, 0]] * 2)
    crops = head_crops(torch.tensor(np.array([texture, opened])).round().byte(), torch.arange(2), boxes)
    points = torch.tensor([64.0, 90, 0]).repeat(1, 468, 1)
    points[0, :2, 1] = torch.tensor([60, 115])
    found = moved_points(points, boxes[:1], head_motion(crops[1:], crops[:1])[0])
    np.testing.assert_allclose(found[0, :2, 1], [60, 117], atol=0.3)
