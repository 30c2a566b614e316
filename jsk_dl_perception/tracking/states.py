"""Each track's filtered position and velocity in a fixed frame, from its 3D boxes."""

import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jsk_dl_perception.detections import NO_TRACK, Detections
from jsk_dl_perception.geometry3d.camera import Floats, Pose
from jsk_dl_perception.tracking import adaptive_filter
from jsk_dl_perception.tracking.association import Mask, cut_sides
from jsk_dl_perception.tracking.camera_motion import Viewpoint
from jsk_dl_perception.tracking.overlaps import Indices

# The first guess of a position's noise, as a share of its distance, and the least noise, in pixels at that distance.
_GUESSED_NOISE = 0.01
_MIN_NOISE_PIXELS = 0.2
# After so many outliers in a row it is the filter that is wrong, and it starts again.
_MAX_OUTLIERS = 3
# About this share of the camera's own motion remains in a velocity, since a box changes with the point of view.
_MOTION_ERROR = 0.01
# The visible surface of a round object lies this many times its own thickness before the centre.
_CENTRE_DEPTH = 1.2
# A velocity is told from standing still at so many standard deviations.
_MOVING_SIGMAS = 3

_ROW = np.dtype(
    [
        ("id", "i8"),
        ("filter", adaptive_filter.FILTER),
        ("measured_at", "f8"),
        ("outliers", "i8"),
        # The last result, and its velocity where that is surely not zero.
        ("position", "f8", 3),
        ("sure_velocity", "f8", 3),
        # At the last measurement: the direction from the camera, and the cut sides of the box.
        ("direction", "f8", 3),
        ("is_cut", "?", 4),
        # The whole object's width and height in metres, as far as they have been seen.
        ("size", "f8", 2),
    ],
    align=True,
)


class Motions(NamedTuple):
    """The states of the tracks among one frame's detections, as parallel arrays."""

    #: Each one's index in the detections.
    indices: Indices
    track_ids: NDArray[np.int64]
    #: [N, 3], in metres and in metres a second.
    positions: Floats
    velocities: Floats
    #: [N, 3, 3]
    position_covariances: Floats
    velocity_covariances: Floats


class TrackStates:
    """The filters of one camera's tracks. One thread may update them while another predicts."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Sorted by id.
        self._rows: NDArray[np.void] = np.zeros(0, _ROW)
        self._meaning: tuple[str, bool] = ("", True)
        # When the last frame was taken, and where the camera was.
        self._last_camera: tuple[float, Pose] | None = None

    def predict(self, track_ids: NDArray[np.int64], seconds: float, fixed_frame: str) -> tuple[Floats, Floats]:
        """Return the positions of these tracks at a time, or NaN, and their velocities, or 0 where they may be 0."""
        positions = np.full((len(track_ids), 3), np.nan)
        velocities = np.zeros((len(track_ids), 3))
        with self._lock:
            if fixed_frame == self._meaning[0]:
                places, known = self._find(track_ids)
                places = places[known]
                velocities[known] = self._rows["sure_velocity"][places]
                elapsed = seconds - self._rows["measured_at"][places]
                positions[known] = self._rows["position"][places] + velocities[known] * elapsed[:, None]
        return positions, velocities

    def update(
        self, found: Detections, to_target: Pose, viewpoint: Viewpoint, seconds: float, timeout: float, on_surface: bool
    ) -> Motions:
        """Take a frame's tracked and located detections, and return their states in the frame of their 3D boxes.

        `to_target` leads from the camera to that frame. Velocities are relative to the viewpoint's fixed frame.
        `on_surface` says that the boxes lie on the objects' visible surfaces.
        """
        assert found.track_ids is not None
        assert found.centres_3d is not None
        assert found.sizes_3d is not None
        (indices,) = ((found.track_ids != NO_TRACK) & ~np.isnan(found.centres_3d[:, 0])).nonzero()
        track_ids = found.track_ids[indices]
        thicknesses = found.sizes_3d[indices, 2] if on_surface else np.zeros(len(indices))
        measured = viewpoint.pose.apply(to_target.apply_inverse(found.centres_3d[indices]))
        seen = _observe(found.boxes[indices], measured, thicknesses, viewpoint)
        with self._lock:
            self._forget(seconds, timeout, (viewpoint.fixed_frame, on_surface))
            places, known = self._find(track_ids)
            rows = np.zeros(len(indices), _ROW)
            if known.any():
                rows[known] = _advance(self._rows[places[known]], seen[known], seconds)
            fresh = ~known | (rows["outliers"] >= _MAX_OUTLIERS)
            if fresh.any():
                rows[fresh] = _start(track_ids[fresh], seen[fresh], seconds)
            estimate = adaptive_filter.estimate(rows["filter"])
            carried = self._carried_velocities(estimate.positions, seconds, viewpoint.pose)
            velocity_variances = estimate.velocity_variances + (_MOTION_ERROR * carried) ** 2
            is_moving = (estimate.velocities**2 > _MOVING_SIGMAS**2 * velocity_variances).any(axis=1, keepdims=True)
            rows["position"] = estimate.positions
            rows["sure_velocity"] = estimate.velocities * is_moving
            self._store(rows, places, known)
        # What is hidden beyond the image's edge counts in the filter, but not in the result, which is the box's centre.
        positions = estimate.positions - _hidden_offsets(rows["size"], seen)
        rotation = viewpoint.pose.matrix @ to_target.matrix.T
        return Motions(
            indices=indices,
            track_ids=track_ids,
            positions=to_target.apply(viewpoint.pose.apply_inverse(positions)),
            velocities=np.einsum("ni,ij->nj", estimate.velocities, rotation),
            position_covariances=np.einsum("ij,ni,ik->njk", rotation, estimate.position_variances, rotation),
            velocity_covariances=np.einsum("ij,ni,ik->njk", rotation, velocity_variances, rotation),
        )

    def _find(self, track_ids: NDArray[np.int64]) -> tuple[Indices, Mask]:
        """Return the row of each id, and whether it has one."""
        stored = self._rows["id"]
        places = stored.searchsorted(track_ids)
        return places, np.append(stored, 0)[places] == track_ids

    def _forget(self, seconds: float, timeout: float, meaning: tuple[str, bool]) -> None:
        """Drop the tracks that have ended, and all of them if positions now mean something else."""
        alive = (np.abs(seconds - self._rows["measured_at"]) <= timeout) & (meaning == self._meaning)
        if meaning != self._meaning:
            self._last_camera = None
        self._meaning = meaning
        if not alive.all():
            self._rows = self._rows[alive]

    def _store(self, rows: NDArray[np.void], places: Indices, known: Mask) -> None:
        self._rows[places[known]] = rows[known]
        if not known.all():
            joined = np.concatenate([self._rows, rows[~known]])
            self._rows = joined[np.argsort(joined["id"])]

    def _carried_velocities(self, positions: Floats, seconds: float, pose: Pose) -> Floats:
        """Note the camera's pose, and return the velocities that these points would have if it carried them."""
        last_seconds, last_pose = self._last_camera or (seconds, pose)
        self._last_camera = (seconds, pose)
        if seconds <= last_seconds:
            return np.zeros_like(positions)
        return (positions - last_pose.apply(pose.apply_inverse(positions))) / (seconds - last_seconds)


_OBSERVATION = np.dtype(
    [
        ("position", "f8", 3),
        ("direction", "f8", 3),
        ("distance", "f8"),
        # What one pixel spans at that distance.
        ("pixel", "f8"),
        # The width and the height across the ray, and their directions.
        ("size", "f8", 2),
        ("axes", "f8", (2, 3)),
        ("is_cut", "?", 4),
        # How far the object's centre is behind `position`.
        ("centre_depth", "f8"),
    ],
    align=True,
)


def _observe(
    boxes: NDArray[np.float32], positions: Floats, thicknesses: Floats, viewpoint: Viewpoint
) -> NDArray[np.void]:
    """Return what one frame shows of each object."""
    camera = viewpoint.camera
    seen = np.zeros(len(boxes), _OBSERVATION)
    offsets = positions - viewpoint.pose.translation
    seen["position"] = positions
    seen["distance"] = np.maximum(np.linalg.norm(offsets, axis=1), 1e-3)
    seen["direction"] = offsets / seen["distance"][:, None]
    seen["pixel"] = seen["distance"] / camera.focal_length[0]
    image_axes = viewpoint.pose.matrix.T[:2]
    along_ray = np.einsum("ai,ni->na", image_axes, seen["direction"])
    # Away from the middle of the image, a thing covers more pixels than its size across the ray would.
    stretch = 1 / np.sqrt(np.maximum(1 - along_ray**2, 1e-6))
    seen["axes"] = (image_axes - along_ray[:, :, None] * seen["direction"][:, None]) * stretch[:, :, None]
    depths = viewpoint.pose.apply_inverse(positions)[:, 2:]
    seen["size"] = (boxes[:, 2:] - boxes[:, :2]) / camera.focal_length * depths / stretch
    seen["is_cut"] = cut_sides(boxes.astype(np.float64), np.array([0, 0, *camera.size], np.float64))
    seen["centre_depth"] = np.minimum(_CENTRE_DEPTH * thicknesses, seen["size"].min(axis=1) / 2)
    return seen


def _start(track_ids: NDArray[np.int64], seen: NDArray[np.void], seconds: float) -> NDArray[np.void]:
    rows = np.zeros(len(seen), _ROW)
    rows["id"] = track_ids
    guessed_sigmas = _GUESSED_NOISE * seen["distance"]
    rows["filter"] = adaptive_filter.start(seen["position"], seconds, guessed_sigmas, _MIN_NOISE_PIXELS * seen["pixel"])
    rows["measured_at"] = seconds
    for name in ("direction", "is_cut", "size"):
        rows[name] = seen[name]
    return rows


def _advance(rows: NDArray[np.void], seen: NDArray[np.void], seconds: float) -> NDArray[np.void]:
    """Move the filters to a new frame, and correct them with what it shows, apart from outliers."""
    filters = rows["filter"]
    adaptive_filter.predict(filters, seconds)
    # Two things move a box while its object stands still. They move the filter's position, and give it no velocity.
    # The visible surface slides round the object as the camera goes by,
    shift = seen["centre_depth"][:, None] * (rows["direction"] - seen["direction"])
    # and more of an object that the image's edge cuts may come into view.
    is_cut = seen["is_cut"][:, :2] | seen["is_cut"][:, 2:]
    sizes = np.where(is_cut, np.maximum(rows["size"], seen["size"]), seen["size"])
    shift += _outwards(rows["is_cut"], (sizes - rows["size"]) / 2, seen["axes"])
    filters["position"] += shift[:, :, None]
    rows["size"] = sizes
    rows["direction"] = seen["direction"]
    rows["is_cut"] = seen["is_cut"]

    measured = seen["position"] + _hidden_offsets(sizes, seen)
    elapsed = np.maximum(seconds - rows["measured_at"], 0)
    good = ~adaptive_filter.are_outliers(filters, measured, elapsed)
    corrected = filters[good]
    adaptive_filter.correct(corrected, measured[good], elapsed[good], _MIN_NOISE_PIXELS * seen["pixel"][good])
    filters[good] = corrected
    rows["measured_at"] = seconds
    rows["outliers"] = np.where(good, 0, rows["outliers"] + 1)
    return rows


def _hidden_offsets(sizes: Floats, seen: NDArray[np.void]) -> Floats:
    """Return how far the middles of whole objects of these sizes are from those of their visible parts."""
    return _outwards(seen["is_cut"], (sizes - seen["size"]) / 2, seen["axes"])


def _outwards(is_cut: Mask, lengths: Floats, axes: Floats) -> Floats:
    """Return vectors in the fixed frame, of these lengths [N, 2] along these axes, towards the cut sides."""
    signs = is_cut[:, 2:].astype(np.float64) - is_cut[:, :2]
    return np.asarray(np.einsum("nai,na->ni", axes, signs * lengths))
