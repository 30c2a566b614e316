"""Reading bags of every storage format and compression, whole and damaged."""

import os
import random
import shutil
from functools import partial

import numpy as np
import pytest

from jsk_dl_perception.datasets.playback import open_playback
from jsk_dl_perception.datasets.recordings import find_recording
from jsk_dl_perception.errors import InputError
from support import bags
from support.bags import CAMERA, GROUND_TRUTH, frames, ground_truth, picture, stamp
from support.machine import shared
from support.scoring import command, refusal, result_of

COUNT = 24


def without_metadata(path, records, **options):
    (bags.ros2(path, records, **options) / "metadata.yaml").unlink()
    return path


#: A function that writes each kind of bag.
WRITERS = {
    "mcap": bags.ros2,
    "sqlite3": partial(bags.ros2, storage="SQLITE3"),
    "humble": bags.humble,
    **{f"ros1 {how}": partial(bags.ros1, compression=how) for how in (None, "BZ2", "LZ4")},
    **{f"mcap chunks {how}": partial(bags.mcap_file, compression=how) for how in ("NONE", "LZ4", "ZSTD")},
    "mcap without chunks": partial(bags.mcap_file, use_chunking=False),
    **{
        f"{storage} {how} {write.__name__}": partial(write, storage=storage, compression=how)
        for storage in ("MCAP", "SQLITE3")
        for how in ("FILE", "MESSAGE")
        for write in (bags.ros2, without_metadata)
    },
    **{
        f"split {write.__name__}": partial(bags.split, write=write)
        for write in (bags.humble, bags.mcap_file, bags.ros1)
    },
}


@pytest.fixture(scope="module")
def labelled_records():
    return frames(range(COUNT)) + ground_truth(range(COUNT))


def read(path):
    """Return the numbers of a bag's frames, each checked against its pixels, and the bag's losses."""
    with open_playback(find_recording(str(path))) as playback:
        numbers = []
        for frame in playback.frames():
            numbers.append((frame.stamp - bags.START) // bags.PERIOD)
            assert np.array_equal(frame.decode().pixels, picture(numbers[-1]))
        return numbers, playback.losses


@pytest.mark.parametrize("kind", WRITERS)
def test_every_kind_gives_each_frame_once_and_in_order(kind, labelled_records, tmp_path, model):
    path = WRITERS[kind](tmp_path / "run", labelled_records)
    assert read(path) == (list(range(COUNT)), [])
    result = result_of("eval", path, "--labels", GROUND_TRUTH, *model)
    assert result["frames"] == {"read": COUNT, "processed": COUNT, "skipped": 0, "labelled": COUNT}
    assert (result["metrics"]["AP"], result["partial"]) == (pytest.approx(1), False)


@pytest.mark.parametrize("write", [bags.mcap_file, bags.humble])
def test_frames_come_in_the_order_of_recording_not_of_writing(write, tmp_path):
    records = frames(range(COUNT))
    random.Random(0).shuffle(records)
    assert read(write(tmp_path / "run", records))[0] == list(range(COUNT))


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("kind", ["mcap", "humble", "ros1 None", "ros1 LZ4", "mcap chunks ZSTD", "mcap without chunks"])
def test_a_bag_that_was_cut_off_gives_what_is_whole_and_is_partial(kind, zeros, tmp_path, model):
    path = WRITERS[kind](tmp_path / "run", frames(range(COUNT), raw=kind in ("mcap", "humble")))
    file = next(path.glob("*.mcap")) if path.is_dir() else path
    size = file.stat().st_size
    os.truncate(file, int(size * 0.7))
    # A file system may keep the length of a file whose last blocks were never written.
    os.truncate(file, size if zeros else int(size * 0.7))
    before = file.read_bytes()
    result = result_of("eval", path, *model)
    assert result["partial"] and file.name in result["sources"][0]["losses"][0]
    assert COUNT / 2 <= result["frames"]["processed"] < COUNT
    assert result["counts"]["red"] == result["frames"]["processed"]
    assert "partial" in command("eval", path, *model).log
    assert file.read_bytes() == before


def test_frames_that_are_only_in_the_write_ahead_log_are_read(tmp_path):
    path, database = bags.humble(tmp_path / "live/run", frames(range(COUNT)), keep_open=True)
    shutil.copytree(path.parent, tmp_path / "dead")
    database.close()
    before = {file: file.read_bytes() for file in (tmp_path / "dead").iterdir()}
    assert read(tmp_path / "dead/run.db3") == (list(range(COUNT)), ["run.db3 was not closed"])
    assert {file: file.read_bytes() for file in (tmp_path / "dead").iterdir()} == before


ODD_NAMES = ["a#b", "a?mode=rwc", "a%20b c", os.fsdecode("走行".encode("shift_jis")), "n" * 253]


@pytest.mark.parametrize("name", ODD_NAMES, ids=["hash", "question mark", "percent", "shift-jis", "253 bytes"])
@pytest.mark.parametrize("kind", ["humble", "SQLITE3 FILE ros2", "mcap", "ros1 LZ4"])
def test_any_name_of_a_file_and_its_folder_is_read_and_nothing_is_left(kind, name, tmp_path):
    written = WRITERS[kind](tmp_path / "run", frames(range(2)))
    file = next(written.glob("run*")) if written.is_dir() else written
    suffixes = "".join(file.suffixes)
    # With a name of 253 bytes, the path is longer than SQLite takes.
    folder = tmp_path / name
    folder.mkdir()
    path = file.rename(folder / (name[: 253 - len(suffixes)] + suffixes))
    before = set(tmp_path.rglob("*"))
    assert read(path) == read(folder) == ([0, 1], [])
    assert find_recording(str(folder)).files == [path]
    assert set(tmp_path.rglob("*")) == before


def test_the_log_of_a_linked_database_lies_beside_its_target(tmp_path):
    path, database = bags.humble(tmp_path / "live/a#b", frames(range(2)), keep_open=True)
    link = tmp_path / "link.db3"
    link.symlink_to(path)
    assert read(link) == ([0, 1], ["link.db3 was not closed"])
    assert find_recording(str(link)).files == [link, path.with_name("a#b.db3-wal")]
    database.close()


def test_a_bags_files_include_its_metadata(tmp_path):
    recording = find_recording(str(bags.ros2(tmp_path / "run", frames(range(2)))))
    assert set(recording.files) == set((tmp_path / "run").iterdir()) > set(recording.frame_files)


def test_a_part_that_is_missing_or_empty_is_a_loss(tmp_path):
    path = bags.split(tmp_path / "run", frames(range(9)), parts=3)
    (path / "metadata.yaml").write_text("rosbag2_bagfile_information: {relative_file_paths: [run_0.db3, run_1.db3]}")
    (path / "run_1.db3").unlink()
    (path / "run_3.db3").touch()
    numbers, losses = read(path)
    assert numbers == [0, 1, 2, 6, 7, 8]
    assert losses == ["run_1.db3 cannot be opened (No such file or directory)", "run_3.db3 is empty"]


@pytest.mark.parametrize("kind", ["humble", "ros1 None", "ros1 BZ2", "mcap chunks NONE", "mcap chunks LZ4"])
def test_damage_anywhere_gives_frames_or_a_clear_error(kind, tmp_path):
    path = WRITERS[kind](tmp_path / "run", frames(range(4)))
    rng = random.Random(1)
    whole = path.read_bytes()
    outcomes = set()
    for _ in range(60):
        at = rng.randrange(len(whole))
        # The file is either cut off here, or has eight bytes overwritten.
        rest = rng.choice([b"", rng.randbytes(8) + whole[at + 8 :]])
        path.write_bytes(whole[:at] + rest)
        try:
            with open_playback(find_recording(str(path))) as playback:
                outcomes.add(len([frame.decode() for frame in playback.frames()]))
        except InputError as error:
            outcomes.add(type(error))
    assert InputError in outcomes and len(outcomes) > 1


def test_a_message_definition_that_is_not_utf8_does_not_cost_the_bag(tmp_path):
    path = bags.mcap_file(tmp_path / "run", frames(range(3)), use_chunking=False)
    whole = path.read_bytes()
    assert b"string format" in whole
    path.write_bytes(whole.replace(b"string format", b"# caf\xe9 format"))
    assert read(path) == ([0, 1, 2], [])


def test_a_bad_frame_is_skipped_and_not_taken_for_an_empty_scene(tmp_path, model):
    bad = (CAMERA, stamp(3) + bags.LAG, bags.compressed(b"no image", stamp(3)))
    path = bags.humble(tmp_path / "run", [*frames(range(3)), bad, *ground_truth(range(4))])
    result = result_of("eval", path, "--labels", GROUND_TRUTH, *model)
    assert result["frames"] == {"read": 4, "processed": 3, "skipped": 1, "labelled": 3}
    assert result["metrics"]["working"]["misses"] == 0
    assert result["sources"][0]["skipped"][0].startswith("run.db3 frame 3, stamp 1700000000.300000000: the compressed")
    assert "no frame of" in refusal("eval", bags.humble(tmp_path / "bad", [bad]), *model)


def test_the_image_topic_is_found_or_the_choices_are_listed(tmp_path, model):
    depth = [("/depth", 5, bags.image(np.zeros((4, 4), np.uint16), 5, encoding="16UC1"))]
    with_depth = bags.humble(tmp_path / "a", frames([0]) + depth)
    assert result_of("eval", with_depth, *model)["sources"][0]["topic"] == CAMERA
    path = bags.humble(tmp_path / "b", [*frames([0, 1]), ("/rear", 5, bags.image(picture(0), 5))])
    listed = refusal("eval", path, *model)
    assert "--topic" in listed and "/camera/image  (png, 2 messages)\n  /rear  (bgr8 320x320, 1 message)" in listed
    assert result_of("eval", path, "--topic", "rear", *model)["frames"]["read"] == 1
    assert "did you mean '/rear'?" in refusal("eval", path, "--topic", "/raer", *model)
    without_images = bags.humble(tmp_path / "c", [])
    assert f"/battery  ({bags.UNKNOWN_TYPE}, 1 message)" in refusal("eval", without_images, *model)


def test_labels_from_a_bag_that_was_cut_off_make_the_result_partial(tmp_path, model):
    labels = bags.mcap_file(tmp_path / "labels", ground_truth(range(COUNT)), "NONE")
    os.truncate(labels, labels.stat().st_size // 2)
    result = result_of("eval", bags.humble(tmp_path / "run", frames(range(COUNT))), "--labels", labels, *model)
    assert result["partial"] and 0 < result["frames"]["labelled"] < COUNT


@pytest.mark.parametrize("name", ["single_depth_color_640x480.bag", "realsense_converted_mcap"])
def test_a_realsense_recording_opens_as_it_is(name, model):
    path = shared(f"data/bags/{name}")
    colour = "/device_0/sensor_1/Color_0/image/data"
    assert f"{colour}  (rgb8 640x480, 1 message)" in refusal("eval", path, *model)
    result = result_of("eval", path, "--topic", colour, *model)
    assert (result["frames"]["processed"], result["partial"]) == (1, False)
