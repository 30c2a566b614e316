"""Finding the recordings that a command line names."""

from jsk_dl_perception.datasets.recordings import find_recordings
from support import bags
from support.bags import frames


def test_a_folder_of_bags_stands_for_each(tmp_path):
    made = [
        bags.ros1(tmp_path / "a", frames([0])),
        bags.split(tmp_path / "day/b", frames([0, 1]), parts=2),
        bags.ros2(tmp_path / "day/c", frames([0])),
        bags.mcap_file(tmp_path / "day/d", frames([0])),
    ]
    assert [each.path for each in find_recordings([str(tmp_path), str(made[2] / "metadata.yaml")])] == made
    chosen = tmp_path / "chosen"
    chosen.mkdir()
    (chosen / "c").symlink_to(made[2])
    (chosen / "loop").symlink_to(chosen)
    assert [each.path for each in find_recordings([str(chosen)])] == [chosen / "c"]
