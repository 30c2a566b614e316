"""The extra per-box outputs that have a meaning to the engines, and so do not arrive in `Detections.extras`."""

#: [keypoints, 3]: x and y on the canvas, and a score.
KEYPOINTS = "keypoints"
#: [5], on the canvas, as oriented_boxes.py defines it. NMS runs on these, and the model's boxes must enclose them.
ORIENTED_BOX = "oriented_box"
#: [weights]: an object's mask is the part of its box in which this weighted sum of the prototypes is positive.
MASK_WEIGHTS = "mask_weights"
