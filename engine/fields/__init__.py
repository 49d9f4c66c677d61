"""Declares the fields of dataclasses, and holds their values to those declarations."""
