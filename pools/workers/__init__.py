"""How workers join, which abilities they have, and how much of their capacity is free."""
