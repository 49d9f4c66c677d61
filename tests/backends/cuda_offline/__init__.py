"""Checks of the CUDA backend with Triton's compiler and launcher, but with no device.

Each module is a program that prints JSON, since it replaces parts of Triton for its whole process.
"""
