"""Field types for the protocols' request bodies."""

from typing import Annotated, TypeVar

from pydantic import Field

_T = TypeVar("_T")

# A long list of wrong items is one error, not a million.
Many = Annotated[list[_T], Field(fail_fast=True)]
