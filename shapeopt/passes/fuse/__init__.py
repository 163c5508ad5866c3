"""Operators of onnxruntime that `--contrib` allows, formed last because no rule can see through them."""
