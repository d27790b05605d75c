"""Translates a JAX function of one image into a batched ONNX graph. Start at `translation.py`.

No network is written twice: `translation` traces the code that trains. Only it imports JAX.
"""
