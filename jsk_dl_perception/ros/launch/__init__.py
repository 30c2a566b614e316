"""What the launch files share. `ros2 launch` runs it in ROS's own Python, which may lack the pip packages."""
