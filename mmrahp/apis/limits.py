"""The limits on one prediction request."""

MAX_BOXES = 300
# Ordered pairs times predicates: 300 boxes with 500 predicates, or 40 with any vocabulary.
MAX_TRIPLETS = 50_000_000
MAX_TOP = 100_000
