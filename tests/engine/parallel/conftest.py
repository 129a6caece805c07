import pytest

from support.models import save_tiny_model


@pytest.fixture(scope="session")
def biased_model(tmp_path_factory):
    """A bias on every layer, and no width that four ranks can share evenly."""
    folder = tmp_path_factory.mktemp("biased")
    return save_tiny_model(folder, attention_bias=True, mlp_bias=True, vocab_size=301)
