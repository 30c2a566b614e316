# For `ros2 launch realsense2_camera rs_launch.py`. The driver need not align the depth: it is registered here.
format_version: 1

cameras:
  realsense:
    image: /camera/camera/color/image_raw
    camera_info: /camera/camera/color/camera_info
    depth: /camera/camera/depth/image_rect_raw
    depth_camera_info: /camera/camera/depth/camera_info
    # On a robot, use base_link or odom.
    target_frame: camera_link
    model: yolox-nano
    track: true
