"""Augments images, with Pillow on the host or JAX on the devices. Start at `transforms.py`.

`randaugment.py` and `autoaugment.py` define the policies with Pillow. `on_device.py` computes the
same augmentations in JAX, from `operations.py` and `crops.py`.
"""
