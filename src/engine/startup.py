"""From a plan and opened ports to a running engine."""

import functools
import logging
from collections.abc import Callable

import attrs

from ..domain.errors import HexinferError
from ..domain.json_fields import Fields
from ..domain.planning.plan import Plan
from ..domain.requests.generation_config import read_rules, suggested_params
from ..ports import (
    Command,
    GrammarCompiler,
    OpenTokenizer,
    Tokenizer,
)
from ..ports.collective import Ranks
from ..ports.ops.sample import SAMPLE
from .core import Engine
from .parallel.broadcast import BroadcastDevice
from .parallel.pipeline import Handoff, PipelineRunner
from .requests.lora_library import LoraLibrary
from .runner.loading import Startup, load_rank
from .runner.model_runner import Runner
from .runner.programs import EagerProgram
from .speculation.loading import DraftFiles, DraftLoader

_log = logging.getLogger("hexinfer")
# For each row of the table, which may be padded, or lack a few tokens for images.
_FEWEST_TOKENS, _MOST_TOKENS = 0.9, 1.01


def start_engine(
    startup: Startup,
    grammars: Callable[[OpenTokenizer], GrammarCompiler],
    loras: LoraLibrary,
    draft: DraftFiles | None = None,
) -> Engine:
    """Loads the weights, plans again with what they really took, and allocates the cache."""
    source, ranks = startup.source, startup.ranks
    tokenizer = source.tokenizer()
    if tokenizer is not None and startup.plan.options.tokenizer:
        _check_fit(tokenizer, startup.plan)
    config = Fields.of(source.config(), "config.json")
    generation = Fields.of(source.generation_config(), "generation_config.json")
    end_ids = generation.counts("eos_token_id") or config.counts("eos_token_id")
    end_ids = end_ids or config.section("text_config").counts("eos_token_id")
    if tokenizer is not None and tokenizer.end_id is not None:
        end_ids += (tokenizer.end_id,)
    # transformers looks in config.json when there is no generation_config.json.
    rules = read_rules(generation or config, startup.plan.model.vocab_size, end_ids)
    drafts = DraftLoader(draft, startup, tokenizer) if draft else None
    startup = drafts.startup if drafts else startup
    broadcast = (
        BroadcastDevice(startup.runtime.device, ranks, startup.plan.stage) if ranks else None
    )
    plan, bound, programs, connector, vision = load_rank(startup, tokenizer, broadcast)
    network, plan = drafts.load(plan, bound) if drafts else (None, plan)
    for note in plan.notes:
        if note not in startup.plan.notes:
            _log.warning(note)
    if ranks and broadcast and plan.stage.count > 1:
        handoff = Handoff(ranks, bound)
        runner: Runner = PipelineRunner(bound, broadcast.lead(handoff.around(programs, 0)), handoff)
    else:
        runner = Runner(bound, broadcast.lead(programs) if broadcast else programs)
    return Engine(
        plan,
        runner,
        tokenizer,
        end_ids={token for token in end_ids if token < plan.model.vocab_size},
        suggested_params=functools.cache(lambda: suggested_params(generation)),
        rules=rules,
        grammars=grammars(tokenizer) if isinstance(tokenizer, OpenTokenizer) else None,
        loras=loras,
        network=network,
        connector=connector,
        vision=(vision, startup.open_image) if vision else None,
        resources=startup.resources,
        fault=lambda: ranks.failure if ranks else None,
    )


def start_follower(startup: Startup, ranks: Ranks) -> Callable[[], None]:
    """Loads a rank above 0. Calling the result follows rank 0 until that closes."""
    broadcast = BroadcastDevice(startup.runtime.device, ranks, startup.plan.stage)
    runtime = startup.runtime.replacing(SAMPLE, _NoSampling())
    plan, bound, programs, *_ = load_rank(attrs.evolve(startup, runtime=runtime), None, broadcast)
    if plan.stage.count > 1:
        programs = Handoff(ranks, bound).around(programs, plan.stage.number)
    return lambda: broadcast.follow(programs)


def _check_fit(tokenizer: Tokenizer, plan: Plan) -> None:
    """Another model's tokenizer gives nonsense, and no error."""
    own, rows = tokenizer.vocabulary, plan.whole_model.vocab_size
    sizes = f"{plan.options.tokenizer} has {own:,} tokens, and the model {rows:,}."
    if own > rows * _MOST_TOKENS:
        raise HexinferError(f"{sizes} Give the model's own --tokenizer.")
    if own < rows * _FEWEST_TOKENS and plan.options.load_format != "dummy":
        _log.warning(f"{sizes} Check that --tokenizer is the model's own.")


class _NoSampling:
    def bind(self, *tensors: object, **settings: object) -> Command:
        return EagerProgram(())
