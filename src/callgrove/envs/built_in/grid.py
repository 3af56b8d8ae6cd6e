"""What the games on a grid share. A cell is (row, column)."""

from collections.abc import Sequence

Cell = tuple[int, int]
MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}


def beside(cell: Cell, move: str, steps: int = 1) -> Cell:
    return cell[0] + steps * MOVES[move][0], cell[1] + steps * MOVES[move][1]


def cells(rows: Sequence[str], marks: str) -> list[Cell]:
    return [(r, c) for r, row in enumerate(rows) for c, mark in enumerate(row) if mark in marks]
