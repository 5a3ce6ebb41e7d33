"""What the routes that return CSV share."""

CSV = {"text/csv": {"schema": {"type": "string", "format": "binary"}}}
FORMULA_START = tuple("=+-@\t\r\n")


def escape_formula(cell: str) -> str:
    return f"'{cell}" if cell.startswith(FORMULA_START) else cell
