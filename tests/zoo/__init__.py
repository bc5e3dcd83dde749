"""Small architectures from other libraries, under ``auto`` on XLA. See ``make zoo``."""
