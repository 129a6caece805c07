"""Two ranks that take one device for two machines' own. Run as a script, it is one of them.

NCCL refuses two ranks on one GPU unless their hosts differ, and then joins them with sockets.
"""

import json
import os
import signal
import socket
import subprocess
import sys

from hexinfer import LLM, HexinferError, SamplingParams

PROMPTS = [[7], [*range(5, 25)], [*range(90, 140)]]
SMALL = {"kv_cache_memory_bytes": "16MiB", "max_num_seqs": 4, "max_num_batched_tokens": 32}


def run_two_ranks(model, *, seconds=300, **options):
    """Rank 0's report. With `stop`, it sends rank 1 that signal, and then asks once more."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    place |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "NCCL_IB_DISABLE": "1"}

    def start(rank, other):
        command = [sys.executable, "-P", __file__, model, json.dumps(SMALL | options), str(other)]
        own = {"RANK": str(rank), "NCCL_HOSTID": f"machine{rank}"}
        return subprocess.Popen(command, env=os.environ | place | own, stdout=subprocess.PIPE)

    with start(1, 0) as follower, start(0, follower.pid) as leader:
        try:
            printed = leader.communicate(timeout=seconds)[0]
            assert leader.returncode == 0
            assert "stop" in options or follower.wait(30) == 0
        finally:
            leader.kill()
            follower.kill()
    return json.loads(printed.splitlines()[-1])


def _be_a_rank(model, options, follower):
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    prompts, stop = [{"prompt_token_ids": each} for each in PROMPTS], options.pop("stop", None)
    with LLM(model, **options) as llm:
        results = llm.generate(prompts, params, use_tqdm=False)
        report = {"graphs": llm.plan.graphs, "tokens": [r.outputs[0].token_ids for r in results]}
        try:
            if stop:
                stream = llm.stream(prompts[0], params.replace(max_tokens=400))
                next(stream)
                os.kill(follower, signal.Signals[stop])
                list(stream)
        except HexinferError as error:
            report["error"] = str(error)
    print(json.dumps(report))


if __name__ == "__main__":
    _be_a_rank(sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3]))
