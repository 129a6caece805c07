"""The engine: add requests, step, and read what each step produced."""

import copy
import functools
import itertools
import random
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from types import TracebackType
from typing import TYPE_CHECKING, Self

import attrs

from ..domain.chat.conversation import Conversation, ToolChoice
from ..domain.chat.images import prompt_with_images
from ..domain.chat.reply import Phase, Reply
from ..domain.errors import HexinferError, RequestError
from ..domain.planning.plan import Plan
from ..domain.requests.generation_config import GenerationRules
from ..domain.requests.lora import LoRARequest
from ..domain.requests.outputs import OutputDelta
from ..domain.requests.sampling import SamplingParams
from ..domain.scheduling.scheduler import Scheduler
from ..models.lora.adapter import Lora
from ..models.vision.encoder import VisionEncoder
from ..ports import GrammarCompiler, Message, Tokenizer
from ..ports.connector import KVConnector
from ..ports.images import OpenImage
from .images.encoding import ImageEncoding
from .images.prompt import ImageReader
from .kv_transfer.blocks import TransferBlocks
from .kv_transfer.transfer import KVTransfer
from .requests.chat_template import ChatTemplate
from .requests.completion import Completion
from .requests.grammar_workers import GrammarWorkers
from .requests.lora_library import LoraLibrary
from .requests.model_rules import ModelRules
from .requests.reader import Prompt, Request, RequestReader
from .runner.model_runner import Runner
from .speculation.drafter import Drafter
from .speculation.network import NetworkProposer
from .step_loop import StepLoop

if TYPE_CHECKING:
    from torch import Tensor

_TEMPLATES_KEPT = 8


@attrs.frozen(kw_only=True)
class EngineStats:
    """Sequences and blocks now; the others count from the start."""

    running: int
    waiting: int
    used_blocks: int
    total_blocks: int
    preemptions: int
    prefix_queries: int
    prefix_hits: int
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    encoded_images: int = 0


class Engine:
    """Built by `hexinfer.wiring.build_engine`; its constructor is not public.

    Any thread may call any method. `prepare` and `prepare_chat` never wait; the others wait for a
    step that is under way. A step's deltas go to whoever called it, so let one thread step.
    """

    def __init__(
        self,
        plan: Plan,
        runner: Runner,
        tokenizer: Tokenizer | None,
        *,
        end_ids: Collection[int],
        suggested_params: Callable[[], SamplingParams],
        rules: GenerationRules,
        grammars: GrammarCompiler | None,
        loras: LoraLibrary,
        network: NetworkProposer | None = None,
        connector: KVConnector | None = None,
        vision: tuple[VisionEncoder, OpenImage] | None = None,
        resources: ExitStack | None = None,
        fault: Callable[[], BaseException | None] = lambda: None,
    ) -> None:
        self.plan = plan
        self.tokenizer = tokenizer
        self.kv_transfer = KVTransfer(connector) if connector else None
        """Present when the engine has a `kv_role`."""
        self._runner: Runner | None = runner
        self._resources = resources or ExitStack()
        self._fault = fault  # what broke outside any step, as when a rank dies
        self._suggested_params = suggested_params
        self._loras = loras
        self._rules = None
        if rules != GenerationRules():
            self._rules = ModelRules(rules, plan.model.vocab_size, end_ids)
        self._encoding = images = None
        if vision and tokenizer:
            encoder, open_image = vision
            images = ImageReader(encoder.vision, open_image, tokenizer, plan)
            self._encoding = ImageEncoding(encoder, plan.options.encoder_cache_bytes)
        embeds = plan.options.enable_prompt_embeds
        self._reader = RequestReader(
            tokenizer=tokenizer,
            vocab_size=plan.model.vocab_size,
            max_model_len=plan.max_model_len,
            end_ids=end_ids,
            finds_messages=plan.cache_groups.bundled,
            grammars=grammars,
            images=images,
            embed_width=plan.model.hidden_size if embeds else None,
            widest_range=plan.limits.tokens if embeds or plan.model.prefix_lm else None,
        )
        need_tokenizer = self._reader.need_tokenizer
        self._chat_template = functools.lru_cache(_TEMPLATES_KEPT)(
            lambda *choices: ChatTemplate(need_tokenizer("Chat"), *choices)
        )
        self._scheduler: Scheduler[Completion] = Scheduler(
            plan.memory.blocks,
            plan.block_size,
            attrs.evolve(plan.limits, sequences=plan.max_num_seqs.value),
            prefix_caching=plan.options.enable_prefix_caching,
            long_rope_after=plan.long_rope_after,
            groups=plan.cache_groups,
            lora_slots=plan.options.max_loras if plan.options.enable_lora else 0,
            stages=plan.stage.count,
        )
        self._transfer_blocks = TransferBlocks(self._scheduler)
        self._requests: dict[str, set[Completion]] = {}
        # The other answers to a prompt that this one is scoring. No delta comes before its scores.
        self._after_scores: dict[Completion, list[Completion]] = {}
        self._grammar_workers = GrammarWorkers(grammars, plan.limits.sequences)
        self._drafter = Drafter(plan, self._scheduler, self._grammar_workers, tokenizer, network)
        self._loop = StepLoop(
            plan, self._scheduler, self._drafter, self._grammar_workers, self._transfer_blocks
        )
        self._numbers = itertools.count()
        self._seeds = random.Random(plan.options.seed)
        self._lock = threading.RLock()
        self._driver: threading.Thread | None = None  # an AsyncEngine's, once it has taken over
        self._late_aborts: list[str] | None = None  # a list while a step is under way

    @property
    def default_params(self) -> SamplingParams:
        """What the model's `generation_config.json` suggests. Raises if hexinfer cannot do that."""
        return copy.copy(self._suggested_params())

    def load_lora(self, lora_request: LoRARequest) -> Lora:
        """Reads and checks an adapter. The result can stand for it, and keeps it in memory."""
        return self._loras.load(lora_request)

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        add_special_tokens: bool = True,
        reply: Reply | None = None,
        lora_request: LoRARequest | Lora | None = None,
    ) -> Request:
        """Tokenises and checks a prompt and compiles its grammar, or raises `RequestError`.

        A `reply` comes with the prompt that a `ChatTemplate` made.
        """
        params = self._suggested_params() if params is None else params
        request = self._reader.read(
            prompt, params, add_special_tokens=add_special_tokens, reply=reply
        )
        return self._loras.adapted(request, lora_request)

    def prepare_chat(
        self,
        messages: Sequence[Message],
        params: SamplingParams | None = None,
        *,
        tools: Sequence[Mapping[str, object]] | None = None,
        tool_choice: str | Mapping[str, object] | None = None,
        parallel_tool_calls: bool = True,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        cache_salt: str | None = None,
        lora_request: LoRARequest | Lora | None = None,
    ) -> Request:
        variables = {
            "tools": tools,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
            "continue_final_message": continue_final_message,
            **(chat_template_kwargs or {}),
        }
        if not isinstance(chat_template, str | None):
            raise RequestError("A chat template must be the Jinja text itself.")
        params = self.default_params.replace(max_tokens=None) if params is None else params
        # Unless the caller makes room for more, a structure is the whole text.
        structure = getattr(params, "structured_outputs", None) if tool_choice is None else None
        choice = ToolChoice.read(
            tools, "none" if structure else tool_choice or "auto", parallel=parallel_tool_calls
        )
        template = self._chat_template(chat_template, tool_call_parser, reasoning_parser)
        text, reply = template.prompt(
            Conversation(messages=messages, variables=variables, choice=choice)
        )
        if structure and not structure.reasoning_markers:
            reply = attrs.evolve(reply, phase=Phase.ANSWER)
        # The template has written the special tokens already.
        salted = prompt_with_images(text, messages) | {"cache_salt": cache_salt}
        return self.prepare(
            salted, params, add_special_tokens=False, reply=reply, lora_request=lora_request
        )

    def expand_images(self, text: str, images: Sequence[object]) -> str:
        """The text that is tokenised for a prompt with these images. Nothing is encoded."""
        reader = self._reader.need_images()
        return reader.expand_text(text, reader.read(images))

    def add(self, request: Request, request_id: str | None = None) -> str:
        """Queues a prepared request, and returns its id."""
        with self._lock:
            self._open_runner()
            if not isinstance(request, Request) or request.reader is not self._reader:
                raise RequestError(
                    "A request must come from this engine's prepare or prepare_chat."
                )
            if request_id is None:
                request_id = next(n for n in map(str, self._numbers) if n not in self._requests)
            if request_id in self._requests:
                raise RequestError(f"The request id {request_id} is in use. Choose another.")
            seed = (
                self._seeds.getrandbits(64) if request.params.seed is None else request.params.seed
            )
            completions = [
                Completion(
                    request_id,
                    index,
                    request,
                    seed=seed,
                    max_model_len=self.plan.max_model_len,
                    tokenizer=self.tokenizer,
                    rules=self._rules,
                )
                for index in range(request.params.n)
            ]
            self._requests[request_id] = set(completions)
            if self._encoding:
                self._encoding.add(completions)
            if request.params.prompt_logprobs is not None:
                self._after_scores[completions[0]], completions = completions[1:], completions[:1]
            self._transfer_blocks.enqueue(completions)
            return request_id

    def abort(self, request_id: str) -> None:
        """Frees a request's blocks at once. It yields nothing more. An unknown id is ignored."""
        with self._lock:
            # The garbage collector may close an abandoned stream in the middle of a step.
            if self._late_aborts is not None:
                self._late_aborts.append(request_id)
                return
            for completion in self._requests.pop(request_id, ()):
                completion.finished = True
                self._after_scores.pop(completion, None)
                self._scheduler.remove(completion)
                self._transfer_blocks.forget(completion)

    @property
    def unfinished(self) -> int:
        """The number of requests that are queued or running."""
        return len(self._requests)

    def step(self) -> list[OutputDelta]:
        """Runs one batch. If it raises, every request is dropped and the engine can start anew."""
        with self._lock:
            runner = self._open_runner()
            aborted = self._late_aborts = []
            try:
                deltas = self._step(runner)
            except BaseException:
                self._drop_everything()
                raise
            finally:
                self._late_aborts = None
            for request_id in aborted:
                self.abort(request_id)
                deltas = [delta for delta in deltas if delta.request_id != request_id]
            return deltas

    def logits(self, token_ids: Sequence[int]) -> "Tensor":
        """float32 [tokens, vocab_size], on the host: row `i` predicts the token after `i`."""
        import torch

        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        request = self.prepare({"prompt_token_ids": token_ids}, params)
        with self._lock, self._open_runner().recording() as rows:
            if self.unfinished:
                raise RequestError("Logits need an idle engine. Let its requests finish first.")
            self.add(request)
            while self.unfinished:
                for delta in self.step():
                    if delta.finish_reason == "error":
                        raise HexinferError(str(delta.stop_reason))
        return torch.cat(rows)

    def reset_prefix_cache(self) -> bool:
        """Forgets every cached prefix. While a request is open it does nothing, and says False."""
        with self._lock:
            if not self._requests:
                self._scheduler.reset()
                self._drafter.reset()
            return not self._requests

    def stats(self) -> EngineStats:
        with self._lock:
            if self._late_aborts is None:
                self._transfer_blocks.settle()
            scheduler, pool = self._scheduler, self._scheduler.pool
            held = self._transfer_blocks.waiting + sum(map(len, self._after_scores.values()))
            return EngineStats(
                running=len(scheduler.running),
                waiting=len(scheduler.waiting) + held,
                used_blocks=pool.total - pool.free,
                total_blocks=pool.total,
                encoded_images=self._encoding.encoded if self._encoding else 0,
                preemptions=scheduler.preemptions,
                prefix_queries=scheduler.prefix_queries,
                prefix_hits=scheduler.prefix_hits,
                drafts=self._drafter.drafts,
                draft_tokens=self._drafter.drafted,
                accepted_tokens=self._drafter.accepted,
            )

    def close(self) -> None:
        """Drops every request, and releases the weights and the cache."""
        with self._lock:
            self._drop_everything()
            self._runner = self._encoding = None
            self._drafter.close()
            self._grammar_workers.close()
            self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def _open_runner(self) -> Runner:
        if self._runner is None:
            raise HexinferError("The engine is closed. Build a new one.")
        if self._driver not in (None, threading.current_thread()):
            raise HexinferError("An AsyncEngine drives this engine. Stream through that.")
        return self._runner

    def _drop_everything(self) -> None:
        for completion in itertools.chain(*self._requests.values()):
            completion.finished = True
            self._transfer_blocks.forget(completion)
        self._requests.clear()
        self._after_scores.clear()
        if self._encoding:
            self._encoding.reset()
        self._loop.reset()

    def _step(self, runner: Runner) -> list[OutputDelta]:
        self._transfer_blocks.settle()
        encoded = self._encoding and self._encoding.advance(idle=not self._scheduler.running)
        accepted = self._loop.step(runner, may_rest=bool(self._requests) and not encoded)
        for completion, delta in accepted:
            for sibling in self._after_scores.pop(completion, ()):
                self._scheduler.add(sibling)
            if delta.finish_reason is not None:
                delta.finished = self._retire(completion)
        return [delta for _, delta in accepted]

    def _retire(self, completion: Completion) -> bool:
        """Returns whether it was its request's last."""
        self._scheduler.remove(completion)
        siblings = self._requests[completion.request_id]
        siblings.remove(completion)
        if not siblings:
            del self._requests[completion.request_id]
        return not siblings
