"""Control messages over ZeroMQ, tensors over torch.distributed, and the kernel's count of both."""
