"""Joining annotations to frames by stamp, frame number or file name, through `jsk-dl eval`."""

from support import bags
from support.bags import GROUND_TRUTH, boxes, frames, ground_truth, picture, square, stamp
from support.labels import coco, folder_of, mot, voc
from support.scoring import command, refusal, result_of, tp_fn_fp


def test_labels_for_ten_of_a_hundred_frames_are_joined_by_header_stamp(tmp_path, model):
    strays = [(GROUND_TRUTH, stamp(0), boxes(stamp(5) + 1, ("red", square(0))))]
    path = bags.mcap_file(tmp_path / "run", frames(range(100)) + ground_truth(range(3, 100, 10)) + strays)
    result = result_of("eval", path, "--labels", GROUND_TRUTH, *model)
    assert result["frames"] == {"read": 100, "processed": 100, "skipped": 0, "labelled": 10}
    assert tp_fn_fp(result) == [10, 0, 0]
    assert result["labels"]["unmatched"] == ["stamp 1700000000.500000001"]
    assert tp_fn_fp(result_of("eval", path, "--labels", GROUND_TRUTH, "--unlabelled-is-empty", *model)) == [10, 0, 90]


def test_label_files_are_joined_by_topic_as_well_as_by_stamp(tmp_path, model):
    rear = [("/rear", stamp(n), bags.compressed(picture(9), stamp(n))) for n in range(3)]
    path = bags.humble(tmp_path / "run", frames(range(3)) + rear)
    annotations = {"camera_image_1700000000_100000000.png": [("red", square(1))], "rear_1700000000_200000000.png": []}
    result = result_of("eval", path, "--topic", bags.CAMERA, "--labels", coco(tmp_path / "l", annotations), *model)
    assert tp_fn_fp(result) == [1, 0, 0] and result["labels"]["unmatched"] == ["rear_1700000000_200000000.png"]


def test_two_cameras_with_equal_stamps_are_told_apart_by_frame_id(tmp_path, model):
    other = [(GROUND_TRUTH, stamp(n), boxes(stamp(n), ("red", square(20)), frame_id="rear")) for n in range(3)]
    path = bags.humble(tmp_path / "run", frames(range(3)) + other + ground_truth(range(3)))
    assert tp_fn_fp(result_of("eval", path, "--labels", GROUND_TRUTH, *model)) == [3, 0, 0]


def test_frames_without_stamps_are_joined_in_order_or_not_at_all(tmp_path, model):
    images = [(bags.CAMERA, n + 1, bags.compressed(picture(n), 0)) for n in range(3)]
    annotations = [(GROUND_TRUTH, n + 1, boxes(0, ("red", square(n)))) for n in range(3)]
    all_labelled = bags.humble(tmp_path / "a", images + annotations)
    assert tp_fn_fp(result_of("eval", all_labelled, "--labels", GROUND_TRUTH, *model)) == [3, 0, 0]
    some_labelled = bags.humble(tmp_path / "b", images + annotations[1:])
    result = result_of("eval", some_labelled, "--labels", GROUND_TRUTH, *model, status=2)
    assert result["metrics"] == {} and "no frame has labels" in result["error"] and result["counts"] == {"red": 3}


def test_images_of_one_name_are_told_apart_by_their_folders(tmp_path, model):
    images = folder_of(tmp_path / "images", {"day/1.png": picture(0), "night/1.png": picture(1)})
    path = voc(tmp_path / "labels", {"night/1.png": [("red", square(1))], "day/1.png": [("red", square(0))]})
    assert tp_fn_fp(result_of("eval", images, "--labels", path, *model)) == [2, 0, 0]
    assert "do not tell which" in command("eval", images, "--labels", coco(path, {"1.png": []}), *model, status=2).log


def test_each_source_may_have_labels_of_its_own(tmp_path, model):
    sources = [bags.humble(tmp_path / f"run{n}", frames([n])) for n in (1, 2)]
    first, second = (("--labels", mot(tmp_path / f"{n}", {"": [("red", square(n))]})) for n in (1, 2))
    assert tp_fn_fp(result_of("eval", *sources, *first, *second, *model)) == [2, 0, 0]
    assert "give --labels once for each" in refusal("eval", *sources, *first, *model)
    assert "given 3 times for 2 recordings" in refusal("eval", *sources, *first, *second, *first, *model)
