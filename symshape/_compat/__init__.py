"""Every private name of torch and torch_xla that symshape relies on.

``core`` binds torch's when it is imported, so a torch that has moved one fails here, once, with a
clear message. ``xla`` touches torch_xla only when it is given an XLA tensor.
"""
