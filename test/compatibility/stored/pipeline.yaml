format_version: 1

defaults: &defaults
  model: export.onnx
  device: cpu
  score_thresh: 0.5

cameras:
  head:
    image: color/image_raw
    depth: depth/image_raw
    camera_info: color/info
    depth_camera_info: depth/info
    target_frame: camera
    priority: 5
    detectors:
      colours: {<<: *defaults, classes: [red, green], track: true, score_thresh: 0.8}
  rear:
    image: image_raw/compressed
    score_thresh: ~
