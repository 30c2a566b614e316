"""The ROS 2 shell round `Detector`. Nothing outside this folder imports ROS."""
