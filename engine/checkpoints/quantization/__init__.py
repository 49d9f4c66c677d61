"""Readers for quantized safetensors. Each turns a format into our layouts, and no value changes.

N is a weight's outputs, K its inputs and G its groups of inputs.
"""
