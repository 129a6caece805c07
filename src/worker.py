"""A local rank above 0. `tensor_parallel_size` starts it, as `python -m hexinfer.worker`."""

import sys

from .adapters.distributed.launcher import take_accelerator
from .adapters.distributed.workers import join_parent, read_job
from .domain import EngineOptions, HexinferError
from .wiring.build import follow


def main() -> None:
    job = read_job()
    ranks = join_parent(job)
    if job["first_accelerator"] is not None:
        take_accelerator(job["first_accelerator"] + ranks.rank)
    try:
        follow(ranks, job["model"], EngineOptions.from_keywords(job["options"]))
    except HexinferError as error:
        if not (ranks.closed or ranks.failure):  # else rank 0 has the cause
            print(f"error: on rank {ranks.rank}: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
