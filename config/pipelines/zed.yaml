# For `ros2 launch zed_wrapper zed_camera.launch.py camera_model:=zed2i`, from the wrapper's version 5.1 on.
# Before that, the image is /zed/zed_node/rgb/image_rect_color. Either way camera_info is found beside it.
format_version: 1

cameras:
  zed:
    image: /zed/zed_node/rgb/color/rect/image
    depth: /zed/zed_node/depth/depth_registered
    rectified: both
    # On a robot, use base_link or odom.
    target_frame: zed_camera_link
    model: yolox-nano
    track: true
