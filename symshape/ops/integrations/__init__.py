"""The ops and functions of torchvision, torch_xla, ``torch.distributed`` and checkpoints."""
