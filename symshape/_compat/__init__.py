"""torch's private names, and what differs between its versions.

``names`` looks names up so that a missing one costs only what uses it, and ``core`` binds most of
them. ``operators`` reads schemas and kernels. ``hooks`` stands in for functions that no mode sees.
"""
