import pytest

from hexinfer import LLM
from support.lora import SMALL, save_adapter


@pytest.fixture(scope="session")
def adapters(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return [save_adapter(folder / f"r{rank}", tiny_model, rank, seed=rank) for rank in (16, 5, 2)]


@pytest.fixture(scope="session")
def llm(tiny_model):
    with LLM(tiny_model, enable_lora=True, max_loras=2, device="cpu", **SMALL) as llm:
        yield llm
