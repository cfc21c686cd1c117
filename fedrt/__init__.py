"""Federated learning on torch.distributed."""
