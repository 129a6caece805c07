"""`kv_transfer_params`: keeping a job's prompts for a decode server, or fetching them."""

import contextlib
import functools
from collections.abc import Callable

import attrs

from ..domain import Plan, RequestError
from ..engine import KVTransfer
from .http.errors import ApiError
from .job import Job
from .prompts import PromptReader
from .schema import JsonObject

_FIELD = "kv_transfer_params"


def transferring_job(
    make_job: Callable[[JsonObject, PromptReader], Job], values: JsonObject, reader: PromptReader
) -> Job:
    transfer, owner = reader.engine.kv_transfer, reader.client.owner
    try:
        return _with_transfer(make_job(values, reader), transfer, reader.engine.plan, owner)
    except Exception:
        # The request is refused, so nobody will come for what is held for it.
        if transfer and isinstance(params := values.get(_FIELD), dict):
            with contextlib.suppress(RequestError):
                transfer.release(params, owner=owner)
        raise


def need_transfer(transfer: KVTransfer | None) -> KVTransfer:
    if transfer is None:
        raise ApiError(400, f"{_FIELD} needs a server started with --kv-role.", _FIELD)
    return transfer


def _with_transfer(job: Job, transfer: KVTransfer | None, plan: Plan, owner: str) -> Job:
    params = job.body.kv_transfer_params
    if not (params.do_remote_prefill or params.do_remote_decode):
        return job
    transfer = need_transfer(transfer)
    if params.do_remote_prefill and params.do_remote_decode:
        raise ApiError(400, "Set do_remote_prefill or do_remote_decode, not both.", _FIELD)
    if params.do_remote_prefill:
        fetching = transfer.fetch(job.requests, params.model_dump(), owner=owner)
        return attrs.evolve(job, requests=fetching)
    if job.body.stream:
        raise ApiError(400, "An answer with do_remote_decode cannot stream. Unset stream.", _FIELD)
    _check_room(job, plan)
    requests, held = transfer.export(job.requests, owner=owner)
    return attrs.evolve(
        job,
        requests=requests,
        fields={_FIELD: held},
        abandon=functools.partial(transfer.release, held, owner=owner),
    )


def _check_room(job: Job, plan: Plan) -> None:
    """Its last answers would wait for the blocks that its first ones hold, and stall the queue."""
    lengths = (
        min(
            plan.max_model_len, len(each.token_ids) + (each.params.max_tokens or plan.max_model_len)
        )
        for each in job.requests
    )
    blocks = job.n * sum(map(plan.cache_groups.blocks_for, lengths))
    if blocks > plan.memory.blocks:
        raise ApiError(
            400,
            f"The request would hold {blocks} blocks at once, and the cache has "
            f"{plan.memory.blocks}. Split it, and set max_tokens and n to 1.",
            _FIELD,
        )
