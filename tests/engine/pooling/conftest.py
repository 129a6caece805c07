import pytest

from support.pooling import TinyPooler


@pytest.fixture
def make(tmp_path):
    return lambda *kind, **settings: TinyPooler(tmp_path, *kind, **settings)


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return TinyPooler(tmp_path_factory.mktemp("bert"), "bert")
