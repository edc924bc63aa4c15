"""Devices and kernels. These modules change speed, never results."""
