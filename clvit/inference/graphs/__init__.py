"""Turns a JAX function of one image into an ONNX graph of a batch, and runs it.

No network has a twin here: `translation` reads the same code that trains. Only it imports JAX.
"""
