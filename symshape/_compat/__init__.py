"""What differs between versions of torch, and between devices.

``names`` looks names up so that a missing one costs only what uses it. ``core`` and ``xla`` bind
every private name of torch and torch_xla. ``backend`` has each kind of device's traits.
``hooks`` stands in for functions that no mode sees. The rest do on XLA what torch_xla cannot, or
cannot do exactly or safely.
"""
