"""What to tell a user who gives a setting that does not exist: a typo, or a name from another detector package."""

from collections.abc import Callable, Collection
from difflib import get_close_matches

# For each of our names, those that jsk_perception, darknet_ros, yolo_ros and Ultralytics have for it.
_OTHER_NAMES = {
    "model": (
        "config_path model_name model_path model_type pretrained_model weights weights_path "
        "yolo_model.config_file.name yolo_model.weight_file.name"
    ),
    "label_names": "fg_class_names yolo_model.detection_classes.names",
    "device": "gpu",
    "precision": "half",
    "score_thresh": "conf threshold yolo_model.threshold.value",
    "nms_thresh": "iou",
    "max_detections": "max_det",
    "track": "tracker use_tracking",
    "depth": "input_depth_topic use_3d",
    "depth_camera_info": "input_depth_info_topic",
    "autostart": "enable",
    "image": "input input_image_topic subscribers.camera_reading.topic",
    "params_file": "network_param_file ros_param_file",
}
_OUR_NAMES = {other: ours for ours, others in _OTHER_NAMES.items() for other in others.split()}
# For each page of the manual, the names without a counterpart. A nested name is listed by its first part.
_NAMES_BY_PAGE = {
    "from-jsk-perception.md": "anchor_scales classifier_name max_size min_size profiling",
    "from-darknet-ros.md": "actions image_view latch publishers queue_size subscribers",
    "from-yolo-ros.md": (
        "augment depth_image_reliability depth_image_units_divisor depth_info_reliability fuse_model "
        "image_reliability imgsz_height imgsz_width maximum_detection_threshold retina_masks use_debug yolo_encoding"
    ),
}
_PAGES = {name: page for page, names in _NAMES_BY_PAGE.items() for name in names.split()}
# Below this, a word is too often another program's own setting.
_MIN_LIKENESS = 0.75


def our_name(given: str) -> str | None:
    """Return our name for a setting of another package, or None."""
    return _OUR_NAMES.get(_normalise(given))


def advice(given: str, known: Collection[str], spell: Callable[[str], str] = repr) -> str:
    """Return the end of a message about an unknown setting, or nothing if there is no advice.

    `known` are the names that could have been given, and `spell` writes one as the user has to type it.
    """
    name = _normalise(given)
    ours = _OUR_NAMES.get(name)
    if ours and ours in known:
        return f"; here it is called {spell(ours)}"
    if page := _PAGES.get(name.partition(".")[0]):
        return f"; docs/{page} says what takes its place"
    matches = get_close_matches(name, known, n=1, cutoff=_MIN_LIKENESS)
    return f" (did you mean {spell(matches[0])}?)" if matches else ""


def _normalise(given: str) -> str:
    """Return the plain name in a flag, in ROS 1's `~name` or `_name`, or in its `nested/name`."""
    return given.lstrip("-~_/").replace("-", "_").replace("/", ".").lower()
