"""How large a model may be. A damaged file must not be able to ask for the machine's memory."""

MAX_INPUT_SIDE = 4096
MAX_CLASSES = 100_000
# Of an open-vocabulary model. A frame's request holds their tokens, and has 64 KiB.
MAX_PROMPTS = 512
MAX_PROMPT_TOKENS = 16
MAX_LAYERS = 5000
# One ONNX graph cannot hold more.
MAX_WEIGHT_BYTES = (1 << 31) - (1 << 26)
# VGG's first layer reaches it at 2048 x 2048.
MAX_FEATURE_MAP_VALUES = 1 << 28
# Before NMS. YOLOv3 has a million at the largest input size.
MAX_BOXES = 1 << 21
