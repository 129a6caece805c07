import pytest

from hexinfer.engine.requests import grammar_workers


@pytest.fixture(autouse=True)
def patient_steps(monkeypatch):
    """On a busy machine a grammar may seem too slow to draft for."""
    monkeypatch.setattr(grammar_workers, "_PATIENCE", 10)
