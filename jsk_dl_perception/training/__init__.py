"""Fine-tuning SSD and YOLO.

The command's own process runs `fallback`, and never imports PyTorch. For each back end that it tries, it starts a
child, `process`, in which `loop` reads the `data`, builds one of the `architectures`, and steps the `trainer`.
"""
