"""Augmentation, by Pillow on the host and by JAX on the devices. Start reading at `on_device.py`.

`randaugment.py` and `autoaugment.py` define the policies with Pillow, and are the reference for
`operations.py`, which computes the same in JAX.
"""
