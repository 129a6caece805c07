import pytest

from support.models import save_byte_tokenizer, save_tiny_model


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=32_768)
    save_byte_tokenizer(folder)
    return folder
