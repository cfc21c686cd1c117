"""Local training: one loop, on a sequential network (the reference) or a stacked one."""
