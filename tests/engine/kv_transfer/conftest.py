import pytest

from support.models import save_byte_tokenizer, save_tiny_model


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=32_768)
    save_byte_tokenizer(folder)
    return folder


@pytest.fixture(params=["GlooConnector", "NixlConnector"])
def transport(request, caplog):
    yield {"kv_transfer_config": {"kv_connector": request.param}}
    assert not any("goes over gloo" in each.message for each in caplog.get_records("call"))
