"""PyTorch on a fleet: the torch.distributed backend, the DDP hook, and what the Strategy builds on."""
