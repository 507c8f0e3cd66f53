"""psvar as a backend of `torch.distributed`. Some builds of torch cannot import its modules."""
