"""Follow one person's face through batches of clips."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from accent_torch.media.video import KEY_INTERVAL
from accent_torch.networks.faces import MARGIN, MAX_FACES, FaceDetector, FaceMesh, Frames, box_around
from accent_torch.ops.head_motion import CROP_SIZE, head_crops, head_motion, moved_boxes, moved_points
from accent_torch.ops.precision import full_precision
from accent_torch.ragged import Ragged, ranges
from accent_torch.transfer import upload

MESH_INTERVALS = (1, 2, 4, 8)  # they divide KEY_INTERVAL, so every piece ends with a mesh
_ZOOMS = (1, 2, 4)
_RECROP_BEYOND = 0.05  # a crop this far from the one that its own mesh asks for is made again
_LOST_BEYOND = 0.25
_SURE_LOGIT, _CLEAR_LEAD = 1.6, 0.3
_LEAST_FIT_TO_SEARCH, _LEAST_FIT_TO_MESHES = 0.75, 0.95  # correlations with their crops, once the head is followed
_FARTHEST_MOTION = 0.2  # in halves of the face's size


class Track(NamedTuple):
    """What the earlier frames of a clip leave for the next, or those of several clips, stacked."""

    frames: Int[Tensor, ""]
    memory: Float[Tensor, "5 4"]  # see `follow`
    searched_box: Float[Tensor, " 4"]  # of the face at the last regular search, or NaN unless there was just one
    last_box: Float[Tensor, " 4"]
    # These are on the device.
    searched_crop: Float[Tensor, "32 32"]
    last_crop: Float[Tensor, "32 32"]
    last_points: Float[Tensor, "468 3"]

    @classmethod
    def at_the_start(cls, device: torch.device) -> "Track":
        nobody = torch.full((1 + MAX_FACES, 4), torch.nan, device="cpu")
        zero = torch.zeros((), device=device)
        crop = zero.expand(CROP_SIZE, CROP_SIZE)
        return cls(torch.tensor(0, device="cpu"), nobody, nobody[0], nobody[0], crop, crop, zero.expand(468, 3))


class FaceTracker(nn.Module):
    """Cropping each frame from the one before cannot be batched, so crops are seeded from key frames instead.

    Boxes decide what to crop next, so they and all frame numbers are on the host. Each round of the networks then waits
    for a GPU once. No point depends on how the clips are cut into pieces and batches.
    """

    revision = 2  # raise it when the points change, so that stored features of tracked rows are not served

    def __init__(self, detector_weights: bytes, mesh_weights: bytes, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.detector, self.mesh = FaceDetector(detector_weights, dtype), FaceMesh(mesh_weights, dtype)

    @full_precision()
    def forward(
        self, frames: Frames, cuts: Ragged, tracks: Sequence[Track | None], mesh_interval: int = 1
    ) -> tuple[Float[Tensor, "frame 468 3"], list[Track]]:
        """Points for every frame, NaN where the person is not seen, and the track with which to continue each clip.

        `cuts` has a sequence for each clip, which marks the frames that follow a cut.
        """
        device, fresh = frames.luma.device, Track.at_the_start(frames.luma.device)
        track = Track(*map(torch.stack, zip(*(own or fresh for own in tracks), strict=True)))
        numbers, ends = ranges(track.frames, cuts.lengths).values, cuts.starts + cuts.lengths - 1
        is_key = numbers % KEY_INTERVAL == 0
        keys = Ragged(is_key.nonzero()[:, 0], (cuts.lengths + KEY_INTERVAL - 1) // KEY_INTERVAL)
        if mesh_interval == 1:
            faces = self._faces(frames, keys.values)
        else:  # a face that is never lost is also searched for now and then, so that bystanders are noticed
            regular = numbers[is_key] % (KEY_INTERVAL * mesh_interval) == 0
            faces, track = self._faces_of_keys(frames, keys, regular, track)
        seeds, memory = follow(keys.with_values(faces), track.memory)
        key_of = is_key.cumsum(0) - 1
        points, boxes = torch.full((len(numbers), 468, 3), torch.nan, device=device), seeds[key_of]

        def mesh(chosen: Bool[Tensor, " frame"]) -> None:
            if len(index := (chosen & ~boxes[:, 0].isnan()).nonzero()[:, 0]):
                found, boxes[index] = self._meshes(frames, index, key_of[index], seeds)
                points.index_copy_(0, upload(index, device), found)

        meshed = (numbers == 0) | ((numbers + 1) % mesh_interval == 0) | cuts.values | cuts.values.roll(-1)
        mesh(meshed.index_fill_(0, ends, True))
        if mesh_interval > 1:
            followed, track = _follow_the_head(frames.luma, cuts.with_values(meshed), points, boxes, track)
            mesh(~meshed & ~followed)
        track = track._replace(frames=track.frames + cuts.lengths, memory=memory)
        return points, [Track(*own) for own in zip(*track, strict=True)]

    def _meshes(
        self, frames: Frames, index: Int[Tensor, " frame"], key_of: Int[Tensor, " frame"], seeds: Float[Tensor, "key 4"]
    ) -> tuple[Float[Tensor, "frame 468 3"], Float[Tensor, "frame 4"]]:
        """The points in `frames[index]` and the boxes around them, starting from the seeds of their key frames."""
        device, boxes, pending = frames.luma.device, seeds[key_of], torch.arange(len(index), device="cpu")
        keys, row, counts = key_of.unique_consecutive(return_inverse=True, return_counts=True)
        shared = index.new_full((len(keys), int(counts.max())), -1)
        shared[row, ranges(torch.zeros_like(counts), counts).values] = index
        mostly_padding = shared.numel() > 1.5 * len(index)
        points = found = self.mesh(frames, *((index, boxes) if mostly_padding else (shared, seeds[keys])))
        for attempt in range(3):
            if attempt:
                found = self.mesh(frames, index[pending], boxes[pending])
                points.index_copy_(0, upload(pending, device), found)
            wanted = box_around(found).cpu()
            drift = _distance(wanted, boxes[pending]) + (wanted[:, 3] - boxes[pending, 3]).sin().abs() / 2
            boxes[pending], lost = wanted, pending[drift > _LOST_BEYOND]
            if not len(pending := pending[drift > _RECROP_BEYOND]):
                return points, boxes
        return points.index_fill_(0, upload(lost, device), torch.nan), boxes.index_fill_(0, lost, torch.nan)

    def _faces_of_keys(
        self, frames: Frames, keys: Ragged, regular: Bool[Tensor, " key"], track: Track
    ) -> tuple[Float[Tensor, "key face 4"], Track]:
        """The face of the last regular search is followed if it was alone. The detector runs where that fails."""
        device, index = frames.luma.device, keys.values
        faces = torch.full((len(index), MAX_FACES, 4), torch.nan, device="cpu")
        faces[regular] = self._faces(frames, index[regular])
        alone = faces.nansum(1).where((~faces[..., 0].isnan()).sum(1, keepdim=True) == 1, torch.nan)
        source = _latest(keys.with_values(regular))
        boxes = torch.cat([track.searched_box, alone])[source]
        crops = torch.cat([track.searched_crop, _crops(frames.luma, index, boxes)])
        searched = crops.index_select(0, upload(source, device))
        if len(others := (~regular).nonzero()[:, 0]):
            chosen = upload(others, device)
            found = torch.column_stack(head_motion(crops[len(keys) :][chosen], searched[chosen], steps=6)).cpu()
            faces[others, 0] = moved_boxes(boxes[others], found[:, :4] / found.new_tensor([MARGIN, MARGIN, 1, 1]))
            lost = others[~(found[:, -1] >= _LEAST_FIT_TO_SEARCH)]
            faces[lost] = self._faces(frames, index[lost])
        ends = keys.starts + keys.lengths - 1
        return faces, track._replace(searched_box=boxes[ends], searched_crop=searched[upload(ends, device)])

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


def _latest(marked: Ragged) -> Int[Tensor, " frame"]:
    """The last marked frame up to each, as an index into a row for each clip's past and then a row for each frame."""
    latest = marked.positions().masked_fill(~marked.values, -1).cummax(0).values
    return torch.where(latest >= marked.bounds()[0], latest + len(marked), marked.owners)


def _tight(boxes: Float[Tensor, "frame 4"]) -> Float[Tensor, "frame 4"]:
    return boxes / boxes.new_tensor([1, 1, MARGIN, 1])


def _crops(luma: Tensor, index: Int[Tensor, " box"], boxes: Float[Tensor, "box 4"]) -> Float[Tensor, "box 32 32"]:
    """Blank where there is no box."""
    crops = torch.zeros(len(index), CROP_SIZE, CROP_SIZE, device=luma.device)
    if len(seen := (~boxes[:, 0].isnan()).nonzero()[:, 0]):
        crops.index_copy_(0, upload(seen, luma.device), head_crops(luma, index[seen], _tight(boxes[seen])))
    return crops


def _follow_the_head(
    luma: Tensor, meshed: Ragged, points: Float[Tensor, "frame 468 3"], boxes: Float[Tensor, "frame 4"], track: Track
) -> tuple[Bool[Tensor, " frame"], Track]:
    """Write the points of the frames between meshes, and tell for which frames that worked.

    The points, boxes and crops of the meshes on either side are interpolated. What the frame's own crop then differs by
    is the part of the head's and the jaw's motion that was not steady.
    """
    device, frames = luma.device, meshed.positions()
    between, ends = frames[~meshed.values], meshed.starts + meshed.lengths - 1
    before = _latest(meshed)[between]
    after = frames.masked_fill(~meshed.values, len(frames)).flip(0).cummin(0).values.flip(0)[between]
    since = torch.cat([meshed.starts - 1, frames])[before]
    share = ((between - since) / (after - since))[:, None]
    first, step = (first := torch.cat([track.last_box, boxes])[before]), boxes[after] - first
    step[:, 3] = (step[:, 3] + torch.pi) % (2 * torch.pi) - torch.pi
    guesses = boxes.index_copy(0, between, first + share * step)
    crops, followed = _crops(luma, frames, guesses), torch.zeros_like(meshed.values)
    if len(between):
        now, before, after = upload(torch.stack([between, before, after]), device)
        share = upload(share[..., None], device)
        motion, fit = head_motion(crops[now], torch.cat([track.last_crop, crops])[before].lerp_(crops[after], share))
        steady = torch.cat([track.last_points, points])[before].lerp_(points[after], share)
        worked = (fit >= _LEAST_FIT_TO_MESHES) & (motion[:, :4].norm(dim=1) <= _FARTHEST_MOTION)
        moved = moved_points(steady, upload(_tight(guesses[between]), device), motion)
        points.index_copy_(0, now, moved.where(worked[:, None, None], torch.nan))
        followed[between] = worked.cpu()
    last = upload(ends, device)
    return followed, track._replace(last_box=boxes[ends], last_crop=crops[last], last_points=points[last])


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
