# Objects on a table for an arm to grasp, seen by `ros2 launch realsense2_camera rs_launch.py`. See docs/grasping.md.
format_version: 1

cameras:
  tabletop:
    image: /camera/camera/color/image_raw
    camera_info: /camera/camera/color/camera_info
    depth: /camera/camera/depth/image_rect_raw
    depth_camera_info: /camera/camera/depth/camera_info
    # Its z axis must point up, and TF must lead to it from the camera.
    target_frame: base_link
    box_3d: upright
    # The room behind the table is out of reach.
    max_depth: 2.0
    model: yolox-nano
    # Without this list, the table itself and the people round it would be objects too.
    classes: [bottle, wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich, orange, broccoli, carrot,
              donut, sports ball, mouse, remote, cell phone, book, vase, scissors, teddy bear, toothbrush]
    # A bottle that is also called a vase is one object.
    agnostic_nms: true
    track: true
    publish_tf: true
