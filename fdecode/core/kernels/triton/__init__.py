"""Each kernel is a torch operator, so that `torch.compile` and dispatch modes see it as one."""
