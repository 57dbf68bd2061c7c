"""Export of a policy or an encoder to one ONNX model, which runs without torch or modalbridge."""
