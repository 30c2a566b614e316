"""The `ros2` command for the ROS in NVIDIA's wheel, which has neither that script nor the `launch` verb."""

import os
import signal
import sys
from importlib.util import find_spec


def launch(arguments):
    """`ros2 launch PACKAGE FILE [NAME:=VALUE ...]`, or the same with a path, and `--show-args`."""
    from ament_index_python.packages import get_package_share_directory
    from launch.actions import IncludeLaunchDescription
    from launch.launch_description_sources import AnyLaunchDescriptionSource

    from launch import LaunchDescription, LaunchService

    values = [tuple(word.split(":=", 1)) for word in arguments if ":=" in word]
    words = [word for word in arguments if ":=" not in word and word not in ("-s", "--show-args")]
    path = (
        os.path.join(get_package_share_directory(words[0]), "launch", words[1]) if len(words) == 2 else "".join(words)
    )
    if not os.path.isfile(path):
        sys.exit(f"no such launch file: {path}\nusage: {launch.__doc__}")
    source = AnyLaunchDescriptionSource(path)
    if len(words) + len(values) < len(arguments):
        for argument in source.try_get_launch_description_without_context().get_launch_arguments():
            print(f"{argument.name}: {argument.description}")
        return 0
    # A shell starts its background jobs with SIGINT ignored, and launch would then never see it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    service = LaunchService(noninteractive=not sys.stdin.isatty())
    service.include_launch_description(LaunchDescription([IncludeLaunchDescription(source, launch_arguments=values)]))
    return service.run()


if __name__ == "__main__":
    if sys.argv[1:2] == ["launch"] and find_spec("ros2launch") is None:
        sys.exit(launch(sys.argv[2:]))
    from ros2cli.cli import main

    sys.exit(main())
