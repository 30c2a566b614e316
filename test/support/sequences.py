"""Frames in which the spotter finds squares that stand still, and MOT rows for them."""

import cv2

from support.spotter import scene

LEFT = ("red", 0, 0)
RIGHT = ("red", 240, 240)


def write_images(folder, frames):
    """Write one image for each list of squares, named as MOTChallenge names them, and return the folder."""
    folder.mkdir(parents=True)
    for number, squares in enumerate(frames, 1):
        cv2.imwrite(str(folder / f"{number:06d}.png"), scene(*squares))
    return folder


def rows(track_id, frames, square=LEFT, end="1,-1,-1,-1"):
    """Return a square's rows for the frames with these numbers. `end` is what follows the box."""
    _, left, top = square
    return "".join(f"{frame},{track_id},{left + 1},{top + 1},40,40,{end}\n" for frame in frames)
