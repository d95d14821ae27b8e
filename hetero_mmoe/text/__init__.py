"""Text to vectors, with a pretrained sentence encoder."""

import os

# Each library reads its switch once, when it is first imported. ONNX Runtime's own function for this comes too late.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
