# For `ros2 launch usb_cam camera.launch.py`. With `ros2 run usb_cam usb_cam_node_exe` the topic is /image_raw.
format_version: 1

cameras:
  usb:
    image: /camera1/image_raw
    model: yolox-nano
    track: true
