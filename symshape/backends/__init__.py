"""What differs between devices: ``traits`` says how, and ``xla`` has all that knows torch_xla."""
