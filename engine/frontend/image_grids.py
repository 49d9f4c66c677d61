"""Chooses the size of an image, in tokens, for a model that takes it in its own proportions."""

import math

from headrace.engine.info import GridLayout


def choose_grid(layout: GridLayout, height: int, width: int, low_detail: bool) -> tuple[int, int]:
    """Rows and columns. They are what the model's own processor gives, where that gives any."""
    cell, most = layout.cell, layout.most_pixels
    if low_detail:
        most = min(most, layout.low_detail_tokens * cell**2)
    if layout.least_pixels is None:
        factor = math.sqrt(most / (height * width))
        rows, columns = (int(factor * side / cell) for side in (height, width))
    else:
        rows, columns = _near_own_size(height, width, cell, min(layout.least_pixels, most), most)
    # A thin image keeps one row or column, and its other side gives way.
    tokens = max(1, most // cell**2)
    longest = min(tokens // max(1, min(rows, columns)), layout.longest_side or tokens)
    return max(1, min(rows, longest)), max(1, min(columns, longest))


def _near_own_size(height: int, width: int, cell: int, least: int, most: int) -> tuple[int, int]:
    rows, columns = round(height / cell), round(width / cell)
    if rows * columns * cell**2 > most:
        shrink = math.sqrt(height * width / most)
        return int(height / shrink / cell), int(width / shrink / cell)
    if rows * columns * cell**2 < least:
        grow = math.sqrt(least / (height * width))
        return math.ceil(height * grow / cell), math.ceil(width * grow / cell)
    return rows, columns
