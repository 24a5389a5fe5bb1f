import os

import pytest


@pytest.fixture(autouse=True)
def remove_openai_variables(monkeypatch):
    """A developer's own key and server must never be used, or billed, by a test."""
    for name in list(os.environ):
        if name.startswith('OPENAI_'):
            monkeypatch.delenv(name)
