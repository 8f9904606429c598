"""Follow one person's face through batches of clips."""

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from accent_torch.media.video import KEY_INTERVAL
from accent_torch.networks.faces import MAX_FACES, FaceDetector, FaceMesh, Frames, box_around
from accent_torch.ops.precision import full_precision
from accent_torch.ragged import Ragged, ranges
from accent_torch.transfer import upload

_ZOOMS = (1, 2, 4)
_RECROP_BEYOND = 0.05  # a crop this far from the one that its own mesh asks for is made again
_LOST_BEYOND = 0.25
_SURE_LOGIT, _CLEAR_LEAD = 1.6, 0.3


class FaceTracker(nn.Module):
    """Cropping each frame from the one before cannot be batched, so crops are seeded from key frames instead."""

    revision = 2  # raise it when the points change, so that stored features of tracked rows are not served

    def __init__(self, detector_weights: bytes, mesh_weights: bytes, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.detector, self.mesh = FaceDetector(detector_weights, dtype), FaceMesh(mesh_weights, dtype)

    @full_precision()
    def forward(
        self, frames: Frames, lengths: Int[Tensor, " clip"], memory: Float[Tensor, "clip 5 4"] | None = None
    ) -> tuple[Float[Tensor, "frame 468 3"], Float[Tensor, "clip 5 4"]]:
        """Points for every frame, NaN where the person is not seen, and the memory with which to continue each clip.

        The boxes decide what to crop next, so they, the lengths and the memory are on the host. Each round of the
        networks then waits for a GPU once.
        """
        device, is_key = frames.luma.device, ranges(torch.zeros_like(lengths), lengths).values % KEY_INTERVAL == 0
        keys, key_of = is_key.nonzero()[:, 0], is_key.cumsum(0) - 1
        faces = Ragged(self._faces(frames, keys), (lengths + KEY_INTERVAL - 1) // KEY_INTERVAL)
        seeds, memory = follow(faces, memory)
        seeded = ~seeds[:, 0].isnan()
        boxes, pending = seeds[key_of], seeded[key_of].nonzero()[:, 0]
        shared = keys.new_full((len(keys), KEY_INTERVAL), -1)
        shared[key_of[pending], pending - keys[key_of[pending]]] = pending
        points, crops = torch.full((len(boxes), 468, 3), torch.nan, device=device), (shared[seeded], seeds[seeded])
        for _ in range(3):
            points.index_copy_(0, upload(pending, device), found := self.mesh(frames, *crops))
            wanted = box_around(found).cpu()
            drift = _distance(wanted, boxes[pending]) + (wanted[:, 3] - boxes[pending, 3]).sin().abs() / 2
            boxes[pending], lost = wanted, pending[drift > _LOST_BEYOND]
            if not len(pending := pending[drift > _RECROP_BEYOND]):
                break
            crops = pending, boxes[pending]
        return points.index_fill_(0, upload(lost, device), torch.nan), memory

    def _faces(self, frames: Frames, keys: Int[Tensor, " frame"]) -> Float[Tensor, "frame face 4"]:
        """Boxes of the faces that the detector finds and the mesh confirms."""
        faces = torch.full((len(keys), MAX_FACES, 4), torch.nan, device=keys.device)
        for zoom in _ZOOMS:
            empty = faces[..., 0].isnan().all(1).nonzero()[:, 0]
            if not len(empty) or (zoom > 1 and 64 * zoom > max(frames.luma.shape[1:])):
                break
            boxes = self._detected(frames, keys[empty], zoom)
            frame, slot = (boxes[..., 2] > 0).nonzero().unbind(1)
            faces[empty[frame], slot] = box_around(self.mesh(frames, keys[empty[frame]], boxes[frame, slot])).cpu()
        return faces

    def _detected(self, frames: Frames, keys: Int[Tensor, " frame"], zoom: int) -> Float[Tensor, "frame face 4"]:
        """Both networks take a face that is upside down for a doubtful upright one, with its eyes for a mouth."""
        found = self.detector(frames, upload(keys, frames.luma.device), zoom).cpu()
        if len(doubtful := ((found[:, 0, 4] < _SURE_LOGIT) & ((found[:, 0, 4] > 0) | (zoom == 1))).nonzero()[:, 0]):
            turned = self.detector(frames, upload(keys[doubtful], frames.luma.device), zoom, turned=True).cpu()
            found[doubtful] = turned.where(turned[..., 4:] > found[doubtful, :, 4:] + _CLEAR_LEAD, found[doubtful])
        return found[..., :4]


def _distance(a: Float[Tensor, "... 4"], b: Float[Tensor, "... 4"]) -> Tensor:
    return (a[..., :2] - b[..., :2]).norm(dim=-1) / b[..., 2] + (a[..., 2] / b[..., 2]).log().abs()


def follow(faces: Ragged, memory: Tensor | None = None) -> tuple[Float[Tensor, "key 4"], Float[Tensor, "clip 5 4"]]:
    """Choose one of the (key, face, 4) boxes in each key frame.

    The person is the largest face of the first frame that has any. The memory holds where they were last seen, then
    where the others were, so that a bystander is not taken for them while they are away. All key frames choose at
    once, from a guess at the memory before each, until the choices bear the guess out. That usually takes two rounds.
    """
    boxes, (first, last) = faces.values, faces.bounds()
    if memory is None:
        memory = boxes.new_full((len(faces), 1 + MAX_FACES, 4), torch.nan)
    slots, before = torch.arange(MAX_FACES, device=faces.device), memory[faces.owners]

    def latest(found: Tensor, remembered: Tensor) -> Tensor:
        key = faces.positions().masked_fill(found.isnan().all((1, 2)), -1).cummax(0).values
        return found[key].where((key >= first)[:, None, None], remembered[faces.owners])

    while True:
        own, others = before[:, :1], before[:, 1:]
        cost = torch.where(own[..., 0].isnan(), -boxes[..., 2], _distance(boxes, own))
        to_others = _distance(boxes[:, :, None], others[:, None]).nan_to_num(torch.inf).amin(2)
        cost, slot = cost.where(cost <= to_others, torch.inf).min(1, keepdim=True)
        seen = cost.isfinite()[..., None]
        box = boxes.take_along_dim(slot[..., None], 1).where(seen, torch.nan)
        rest = boxes.masked_fill(seen & (slots == slot)[..., None], torch.nan)
        after = torch.cat([latest(box, memory[:, :1]), latest(rest, memory[:, 1:])], 1)
        guess, before = before, after.roll(1, 0).index_copy_(0, faces.starts, memory)
        if guess.nan_to_num(-1).equal(before.nan_to_num(-1)):
            return box[:, 0], after[last[faces.starts]]
