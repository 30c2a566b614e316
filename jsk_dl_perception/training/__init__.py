"""Fine-tuning SSD and YOLO. Only the process that trains imports PyTorch."""
