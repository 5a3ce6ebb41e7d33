"""The workers that a waiting task may not use, though they have room for it."""
