"""Terms as torch's ``SymInt``, ``SymFloat`` and ``SymBool``."""
