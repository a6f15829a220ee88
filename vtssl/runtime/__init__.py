"""Where torch computes: devices, processes, precision and kernels."""
