"""A regular package, so that projects/hpt/tests/test_compatibility.py cannot shadow it."""
