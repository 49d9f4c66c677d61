"""Blocks outside the device's cache: in host memory, on disk, and on another worker."""
