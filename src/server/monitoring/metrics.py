"""Prometheus metrics, under vLLM's names and labels."""

import functools
from collections.abc import Iterator, Sequence

import attrs
import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ...engine import AsyncEngine, KVTransfer
from ...engine.pooling.core import PoolingEngine

_Figure = tuple[type[GaugeMetricFamily] | type[CounterMetricFamily], str, str, float]
_LABELS = ("engine", "model_name")
_OLDER_NAMES = {
    "vllm:inter_token_latency_seconds": "vllm:time_per_output_token_seconds",
    "vllm:kv_cache_usage_perc": "vllm:gpu_cache_usage_perc",
}
SECONDS = [
    float(f"{step}e{power}") for power in range(-3, 3) for step in (1, 1.5, 2, 2.5, 4, 5, 7.5)
]
_COUNTS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


@attrs.define
class CompletionTimes:
    """By `time.monotonic`."""

    arrived: float
    first: float = 0.0
    latest: float = 0.0
    tokens: int = 0


class _ModelMetrics:
    """What every kind of model has."""

    def __init__(self, model: str) -> None:
        self._labels = ("0", model)
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts.")
        self._whole = self._histogram("e2e_request_latency_seconds", "From arrival to the end.")

    def render(self) -> bytes:
        return prometheus.generate_latest(_WithOlderNames(self.registry))

    def _counter(self, name: str, meaning: str) -> prometheus.Counter:
        counter = prometheus.Counter(f"vllm:{name}", meaning, _LABELS, registry=self.registry)
        return counter.labels(*self._labels)

    def _histogram(
        self, name: str, meaning: str, buckets: Sequence[float] = SECONDS
    ) -> prometheus.Histogram:
        return prometheus.Histogram(
            f"vllm:{name}", meaning, _LABELS, registry=self.registry, buckets=buckets
        ).labels(*self._labels)


class PoolingMetrics(_ModelMetrics):
    def __init__(self, engine: PoolingEngine, model: str) -> None:
        super().__init__(model)
        for state, meaning in (("running", "Inputs in the step."), ("waiting", "Inputs queued.")):
            gauge = prometheus.Gauge(
                f"vllm:num_requests_{state}", meaning, _LABELS, registry=self.registry
            )
            gauge.labels(*self._labels).set_function(functools.partial(getattr, engine, state))

    def note_end(self, tokens: int, seconds: float) -> None:
        self.prompt_tokens.inc(tokens)
        self._whole.observe(seconds)


class Metrics(_ModelMetrics):
    def __init__(self, engine: AsyncEngine, model: str) -> None:
        super().__init__(model)
        self.registry.register(_EngineCollector(engine, self._labels))
        self.generation_tokens = self._counter("generation_tokens", "Tokens of answers.")
        ended = prometheus.Counter(
            "vllm:request_success",
            "Answers that ended.",
            (*_LABELS, "finished_reason"),
            registry=self.registry,
        )
        reasons = ("stop", "length", "abort", "error")
        self.ended = {reason: ended.labels(*self._labels, reason) for reason in reasons}
        histogram = self._histogram
        self._first = histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._gaps = histogram("inter_token_latency_seconds", "From one token to the next.")
        self._pace = histogram("request_time_per_output_token_seconds", "An answer's mean gap.")
        self._queue = histogram("request_queue_time_seconds", "From arrival to the first step.")
        self._prefill = histogram("request_prefill_time_seconds", "First step to first token.")
        self._decode = histogram("request_decode_time_seconds", "First token to last token.")
        self._inference = histogram("request_inference_time_seconds", "First step to last token.")
        self._prompts = histogram("request_prompt_tokens", "A prompt's length.", _COUNTS)
        self._answers = histogram("request_generation_tokens", "An answer's length.", _COUNTS)
        self._longest = histogram(
            "request_max_num_generation_tokens", "A request's longest answer.", _COUNTS
        )

    def note_token(self, times: CompletionTimes, now: float) -> None:
        if times.tokens:
            self._gaps.observe(now - times.latest)
        else:
            times.first = now
            self._first.observe(now - times.arrived)
        times.latest = now
        times.tokens += 1
        self.generation_tokens.inc()

    def note_end(
        self, times: CompletionTimes, reason: str, scheduled_at: float, prompt: int
    ) -> None:
        self.ended[reason].inc()
        self._whole.observe(times.latest - times.arrived)
        self._queue.observe(scheduled_at - times.arrived)
        self._prefill.observe(times.first - scheduled_at)
        self._decode.observe(times.latest - times.first)
        self._inference.observe(times.latest - scheduled_at)
        if times.tokens > 1:
            self._pace.observe((times.latest - times.first) / (times.tokens - 1))
        self._prompts.observe(prompt)
        self._answers.observe(times.tokens)

    def note_request(self, longest_completion: int) -> None:
        self._longest.observe(longest_completion)

    def token_totals(self) -> tuple[float, float]:
        """Of prompts, and of answers."""
        counters = (self.prompt_tokens, self.generation_tokens)
        prompts, answers = (next(iter(each.collect())).samples[0].value for each in counters)
        return prompts, answers


class _WithOlderNames(Collector):
    def __init__(self, registry: prometheus.CollectorRegistry) -> None:
        self._registry = registry

    def collect(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            yield family
            if older := _OLDER_NAMES.get(family.name):
                twin = Metric(older, family.documentation, family.type)
                for name, labels, value, *_ in family.samples:
                    twin.add_sample(name.replace(family.name, older), labels, value)
                yield twin


class _EngineCollector(Collector):
    def __init__(self, engine: AsyncEngine, labels: Sequence[str]) -> None:
        self._engine, self._labels = engine, labels

    def collect(self) -> Iterator[Metric]:
        stats, plan = self._engine.stats(), self._engine.engine.plan
        used = stats.used_blocks / stats.total_blocks
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        figures: list[_Figure] = [
            (gauge, "num_requests_running", "Answers in the batch.", stats.running),
            (gauge, "num_requests_waiting", "Answers in the queue.", stats.waiting),
            (gauge, "kv_cache_usage_perc", "The share of blocks in use, up to 1.", used),
            (counter, "prefix_cache_queries", "Tokens looked up.", stats.prefix_queries),
            (counter, "prefix_cache_hits", "Tokens found in the cache.", stats.prefix_hits),
            (counter, "num_preemptions", "Answers that gave up their blocks.", stats.preemptions),
        ]
        if plan.options.speculative_config:
            figures += [
                (counter, "spec_decode_num_drafts", "Runs of draft tokens.", stats.drafts),
                (counter, "spec_decode_num_draft_tokens", "Draft tokens.", stats.draft_tokens),
                (
                    counter,
                    "spec_decode_num_accepted_tokens",
                    "Draft tokens accepted.",
                    stats.accepted_tokens,
                ),
            ]
        if transfer := self._engine.engine.kv_transfer:
            figures += _transfer_figures(transfer)
        for kind, name, meaning, value in figures:
            family = kind(f"vllm:{name}", meaning, labels=_LABELS)
            family.add_metric(self._labels, value)
            yield family
        cache = {
            "engine": self._labels[0],
            "block_size": plan.block_size,
            "num_gpu_blocks": stats.total_blocks,
            "enable_prefix_caching": plan.options.enable_prefix_caching,
        }
        info = gauge("vllm:cache_config_info", "The KV cache's set-up.", labels=list(cache))
        info.add_metric([str(value) for value in cache.values()], 1)
        yield info


def _transfer_figures(transfer: KVTransfer) -> list[_Figure]:
    stats, gauge, counter = transfer.stats(), GaugeMetricFamily, CounterMetricFamily
    return [
        (gauge, "kv_transfer_peers", "Servers that this one is paired with.", stats.peers),
        (gauge, "kv_transfer_held", "Prompts that wait for a decode server.", stats.held),
        (counter, "kv_transfers", "Prompts whose KV was moved.", stats.transfers),
        (counter, "kv_transfer_tokens", "Their tokens.", stats.tokens),
        (counter, "kv_transfer_bytes", "Their KV, counting each head once.", stats.bytes),
        (counter, "kv_transfer_seconds", "The time that they took.", stats.seconds),
        (counter, "kv_transfer_failures", "Transfers that failed.", stats.failures),
        (counter, "kv_transfer_expired", "Prompts whose lease ran out.", stats.expired),
    ]
