"""From a `speculative_config` to the draft model or head that it names."""

from collections.abc import Mapping
from functools import partial

from ..domain import EngineOptions, Fields, HexinferError
from ..domain.errors import naming_draft
from ..domain.planning.draft import DraftSpec
from ..domain.speculation.config import DRAFT_MODEL, EAGLE3, MTP, NGRAM, SpeculativeConfig
from ..engine.speculation.loading import DraftFiles
from ..models import Architecture, ArchitectureReader
from ..models.pooling.architecture import PoolingArchitecture
from ..models.registry import read_architecture
from ..models.speculators.eagle3 import read_eagle3
from ..models.speculators.mtp import read_mtp
from ..models.speculators.speculator import Speculator
from ..ports import ModelSource
from .families import installed_families
from .sources import open_checkpoint, open_source


def open_draft(
    options: EngineOptions,
    source: ModelSource,
    target: Architecture | PoolingArchitecture,
    extra: Mapping[str, ArchitectureReader],
) -> DraftFiles | None:
    """It reads only `config.json`."""
    config = options.speculative_config
    # A pooling model's plan refuses the option.
    if config is None or config.method == NGRAM or isinstance(target, PoolingArchitecture):
        return None
    if config.method == MTP:
        speculator = read_mtp(target)
    else:
        located = EngineOptions(revision=config.revision, download_dir=options.download_dir)
        with naming_draft():
            source = open_source(config.model, located)
            speculator = _read(config, Fields.of(source.config(), "config.json"), target, extra)
    return DraftFiles(speculator, source, partial(open_checkpoint, source, options))


def _read(
    config: SpeculativeConfig,
    settings: Fields,
    target: Architecture,
    extra: Mapping[str, ArchitectureReader],
) -> Speculator:
    kind = settings.text("speculators_model_type", "")
    if kind == EAGLE3:
        return read_eagle3(settings, target)
    if kind or config.method == EAGLE3 or settings.has("draft_vocab_size"):
        raise HexinferError(
            f"{config.model} is not an EAGLE-3 head in the speculators format, which is the one "
            "kind of head that can be named. Convert it with `speculators convert`."
        )
    model = read_architecture(settings, extra, installed_families())
    return Speculator(spec=DraftSpec(method=DRAFT_MODEL, model=model.spec), graph=model.graph)
