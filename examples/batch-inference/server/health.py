"""The pool's health script. It asks for a real embedding, so it also notices a server that hangs or answers NaN."""

import math

from model import embed

[vector] = embed(["Are you there?"], timeout=20)
if not math.isclose(math.hypot(*vector), 1, abs_tol=0.01):
    raise SystemExit("The model server gave a vector that is not of length 1.")
