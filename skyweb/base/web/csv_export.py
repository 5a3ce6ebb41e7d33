"""Helpers for the routes that return CSV."""

# Describes a CSV body in the OpenAPI document.
CSV = {"text/csv": {"schema": {"type": "string", "format": "binary"}}}
FORMULA_START = tuple("=+-@\t\r\n")


def escape_formula(cell: str) -> str:
    """Prefixes a quote where a spreadsheet would run the cell as a formula, which a user's text could exploit."""
    return f"'{cell}" if cell.startswith(FORMULA_START) else cell
