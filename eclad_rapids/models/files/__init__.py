"""Models that come whole in one file: ONNX, `.pt2` and Ultralytics' checkpoints."""
