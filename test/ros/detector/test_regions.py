"""`roi`, `ignore_mask` and `tile_size` as a node's parameters."""

import cv2
import numpy as np

from support.detector_node import result_for, set_parameters, start_and_connect
from support.ros import image, labels
from support.spotter import scene


def test_regions_change_while_frames_flow_and_a_bad_one_is_refused(peer, spotter, tmp_path):
    frame = image(scene(("red", 80, 40), ("blue", 240, 240)))
    _, camera, results = start_and_connect(peer, model=spotter, roi=[160, 160, 320, 320], max_detections=1)
    (found,) = result_for(peer, camera, results, frame).detections
    assert (found.bbox.center.position.x, found.bbox.size_x) == (250, 20)

    mask = tmp_path / "mask.png"
    assert "cannot read ignore_mask" in set_parameters(peer, ignore_mask=str(mask)).reason
    cv2.imwrite(str(mask), np.uint8([[255, 0], [0, 0]]))
    assert set_parameters(peer, roi="", ignore_mask=str(mask), tile_size=200).successful
    assert labels(result_for(peer, camera, results, frame)) == ["blue"]
    cv2.imwrite(str(mask), np.uint8([[0, 0], [0, 255]]))
    assert set_parameters(peer, ignore_mask=str(mask)).successful
    assert labels(result_for(peer, camera, results, frame)) == ["red"]
