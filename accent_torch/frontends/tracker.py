"""Follow one person's face through batches of clips."""

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from accent_torch.data.video import KEY_INTERVAL
from accent_torch.frontends.faces import MAX_FACES, FaceDetector, FaceMesh, Frames, box_around
from accent_torch.ops.precision import full_precision
from accent_torch.ragged import Ragged

_ZOOMS = (1, 2, 4)
_RECROP_BEYOND = 0.05  # a crop this far from the one that its own mesh asks for is made again
_LOST_BEYOND = 0.25


class FaceTracker(nn.Module):
    """Cropping each frame from the one before cannot be batched, so crops are seeded from key frames instead."""

    revision = 2  # raise it when the points change, so that stored features of tracked rows are not served

    def __init__(self, detector_weights: bytes, mesh_weights: bytes) -> None:
        super().__init__()
        self.detector, self.mesh = FaceDetector(detector_weights), FaceMesh(mesh_weights)

    @full_precision()
    def forward(
        self, frames: Frames, lengths: Tensor, memory: Float[Tensor, "clip 5 4"] | None = None
    ) -> tuple[Float[Tensor, "frame 468 3"], Float[Tensor, "clip 5 4"]]:
        """Points for every frame, NaN where the person is not seen, and the memory with which to continue each clip."""
        clips = Ragged(frames.luma, lengths)
        is_key = clips.steps() % KEY_INTERVAL == 0
        keys, key_of = is_key.nonzero()[:, 0], is_key.cumsum(0) - 1
        faces = Ragged(self._faces(frames, keys), (lengths + KEY_INTERVAL - 1) // KEY_INTERVAL)
        seeds, memory = follow(faces, memory)
        seeded = ~seeds[:, 0].isnan()
        boxes, pending = seeds[key_of], seeded[key_of].nonzero()[:, 0]
        shared = keys.new_full((len(keys), KEY_INTERVAL), -1)
        shared[key_of[pending], pending - keys[key_of[pending]]] = pending
        points, crops = boxes.new_full((len(boxes), 468, 3), torch.nan), (shared[seeded], seeds[seeded])
        for _ in range(3):
            points[pending] = self.mesh(frames, *crops)
            wanted = box_around(points[pending])
            drift = _distance(wanted, boxes[pending]) + (wanted[:, 3] - boxes[pending, 3]).sin().abs() / 2
            boxes[pending], lost = wanted, pending[drift > _LOST_BEYOND]
            if not len(pending := pending[drift > _RECROP_BEYOND]):
                break
            crops = pending, boxes[pending]
        points[lost] = torch.nan
        return points, memory

    def _faces(self, frames: Frames, keys: Int[Tensor, " frame"]) -> Float[Tensor, "frame face 4"]:
        """Boxes of the faces that the detector finds and the mesh confirms."""
        faces = torch.full((len(keys), MAX_FACES, 4), torch.nan, device=frames.luma.device)
        for zoom in _ZOOMS:
            empty = faces[..., 0].isnan().all(1).nonzero()[:, 0]
            if not len(empty) or (zoom > 1 and 64 * zoom > max(frames.luma.shape[1:])):
                break
            boxes = self.detector(frames, keys[empty], zoom)
            frame, slot = (boxes[..., 2] > 0).nonzero().unbind(1)
            faces[empty[frame], slot] = box_around(self.mesh(frames, keys[empty[frame]], boxes[frame, slot]))
        return faces


def _distance(a: Float[Tensor, "... 4"], b: Float[Tensor, "... 4"]) -> Tensor:
    return (a[..., :2] - b[..., :2]).norm(dim=-1) / b[..., 2] + (a[..., 2] / b[..., 2]).log().abs()


def follow(faces: Ragged, memory: Tensor | None = None) -> tuple[Float[Tensor, "key 4"], Float[Tensor, "clip 5 4"]]:
    """Choose one of the (key, face, 4) boxes in each key frame, stepping all clips at once.

    The person is the largest face of the first frame that has any. The memory holds where they were last seen, then
    where the others were, so that a bystander is not taken for them while they are away.
    """
    padded = faces.padded(torch.nan)
    if memory is None:
        memory = padded.new_full((len(faces), 1 + MAX_FACES, 4), torch.nan)
    own, others = memory[:, :1], memory[:, 1:]
    slots, chosen = torch.arange(MAX_FACES, device=faces.device), []
    for boxes in padded.unbind(1):
        cost = torch.where(own[..., 0].isnan(), -boxes[..., 2], _distance(boxes, own))
        to_others = _distance(boxes[:, :, None], others[:, None]).nan_to_num(torch.inf).amin(2)
        cost, slot = cost.where(cost <= to_others, torch.inf).min(1, keepdim=True)
        seen = cost.isfinite()[..., None]
        box = boxes.take_along_dim(slot[..., None], 1).where(seen, torch.nan)
        rest = boxes.masked_fill(seen & (slots == slot)[..., None], torch.nan)
        own, others = box.where(seen, own), others.where(rest.isnan().all((1, 2), keepdim=True), rest)
        chosen.append(box)
    return torch.cat(chosen, 1)[faces.owners, faces.steps()], torch.cat([own, others], 1)
