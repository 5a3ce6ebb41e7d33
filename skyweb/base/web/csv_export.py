"""Helpers for the routes that return CSV."""

FORMULA_START = tuple("=+-@\t\r\n")


def escape_formula(cell: str) -> str:
    """Prefixes `'` if a spreadsheet would run the cell as a formula, since the text may come from any user."""
    return f"'{cell}" if cell.startswith(FORMULA_START) else cell
