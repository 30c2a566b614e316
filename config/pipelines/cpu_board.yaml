# A board without CUDA, which needs its cores for other work too. The camera is `ros2 run usb_cam usb_cam_node_exe`.
format_version: 1

defaults:
  device: cpu
  cpu_threads: 2
  match_aspect: true
  lazy: true

cameras:
  front:
    image: /image_raw
    model: yolox-nano
    max_rate: 5
    track: true
