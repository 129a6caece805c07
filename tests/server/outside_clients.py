"""Other people's tools, unchanged, against real servers. scripts/test-clients runs this file."""

import json

import pytest

from support.clients import downloaded, run
from support.models import SMOLLM_135M
from support.server import serving, wait_until

# The first ending is the right one. Some are too hard for the model, so the score can differ.
QUIZ = [
    ("The capital of France is", "Paris", "Rome", "a kind of cheese"),
    ("Water freezes at zero degrees", "Celsius", "north", "of separation"),
    ("A spider has this many legs:", "eight", "two", "six"),
    ("The opposite of hot is", "cold", "warm", "heavy"),
    ("17 times 23 is", "391", "361", "401"),
    ("The capital of Burkina Faso is", "Ouagadougou", "Bamako", "Niamey"),
    ("Bees make", "honey", "milk", "a lot of money"),
    ("The chemical symbol for tungsten is", "W", "T", "Tu"),
    ("The day after Tuesday is", "Wednesday", "Monday", "a holiday"),
    ("Spelled backwards, the word drawer reads", "reward", "drawer", "redraw"),
    ("The largest planet is", "Jupiter", "Earth", "the Moon"),
    ("In German, a girl is a", "Mädchen", "Junge", "girl"),
]
TASKS = {
    "quiz_choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "endings",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    },
    "quiz_written": {
        "output_type": "generate_until",
        "doc_to_target": " {{endings[0]}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    },
}


@pytest.fixture(scope="module")
def smollm():
    return downloaded(SMOLLM_135M)


@pytest.fixture(scope="module")
def smollm_server(smollm):
    flags = ("--served-model-name", "smollm", "--device", "cpu", "--dtype", "float32")
    with serving(smollm, *flags, "--kv-cache-memory-bytes", "512MiB") as server:
        yield server


def test_guidellm_completes_every_request(smollm, smollm_server, tmp_path):
    run(
        tmp_path,
        "guidellm",
        "run",
        f"--backend=kind=openai_http,target={smollm_server.url}",
        f"--tokenizer=kind=huggingface_auto,model={smollm}",
        "--profile=kind=concurrent,streams=8",
        "--constraint=kind=max_requests,count=24",
        "--constraint=kind=max_duration,seconds=240",
        "--data=kind=synthetic_text,prompt_tokens=24,output_tokens=12",
        "--output=kind=json,path=report.json",
        "--disable-progress",
    )
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    totals, requests = benchmark["metrics"]["request_totals"], benchmark["requests"]["successful"]
    print(totals)
    assert (totals["successful"], totals["errored"], totals["incomplete"]) == (24, 0, 0)
    assert all(each["output_tokens"] == 12 and each["time_to_first_token_ms"] for each in requests)


def evaluate(folder, back_end, settings):
    """Returns lm-eval's scores, and what the model gave for each question."""
    options = ("--tasks", ",".join(TASKS), "--include_path", "tasks", "--batch_size", 12)
    outputs = ("--log_samples", "--output_path", back_end, "--device", "cpu")
    run(folder, "lm_eval", "--model", back_end, "--model_args", settings, *options, *outputs)
    (summary,) = (folder / back_end).rglob("results_*.json")
    results = json.loads(summary.read_text())["results"]
    replies = {}
    for task in TASKS:
        (samples,) = (folder / back_end).rglob(f"samples_{task}_*.jsonl")
        lines = map(json.loads, samples.read_text().splitlines())
        replies[task] = [reply for line in lines for reply in line["filtered_resps"]]
    scores = results["quiz_choice"]["acc,none"], results["quiz_written"]["exact_match,none"]
    return scores, replies["quiz_choice"], replies["quiz_written"]


def test_lm_eval_scores_as_with_transformers(smollm, smollm_server, tmp_path):
    rows = [json.dumps({"start": start, "endings": endings}) for start, *endings in QUIZ]
    (tmp_path / "quiz.jsonl").write_text("\n".join(rows))
    (tmp_path / "tasks").mkdir()
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "quiz.jsonl"}}}
    for name, task in TASKS.items():
        common = {"task": name, "test_split": "test", "doc_to_text": "{{start}}", **data}
        (tmp_path / "tasks" / f"{name}.yaml").write_text(json.dumps(common | task))
    address = f"base_url={smollm_server.url}/v1/completions,max_retries=1"
    scores, choices, texts = evaluate(
        tmp_path, "local-completions", f"model=smollm,tokenizer={smollm},{address}"
    )
    oracle = evaluate(tmp_path, "hf", f"pretrained={smollm},dtype=float32")
    pairs = list(zip(choices, oracle[1], strict=True))
    gap = max(abs(float(ours[0]) - float(theirs[0])) for ours, theirs in pairs)
    print(f"served: {scores}, transformers: {oracle[0]}, largest log-likelihood gap: {gap:.1e}")
    assert scores == oracle[0] and all(0 < score < 1 for score in scores)
    assert gap < 1e-3 and all(ours[1] == theirs[1] for ours, theirs in pairs)
    assert texts == oracle[2]


def with_plain_prompts(part):
    """Narrows each part of the OpenAPI schema to the features that the server has turned on."""
    if "prompt_embeds" in part.get("properties", ()):
        part["required"] = [*part.get("required", ()), "prompt"]
        part["properties"]["prompt"]["anyOf"].remove({"type": "null"})
    for name in (
        "kv_transfer_params",
        "prompt_embeds",
        "prompt_is_token_ids",
        "bidirectional_ranges",
    ):
        part.get("properties", {}).pop(name, None)
    return part


def test_schemathesis_finds_no_server_error(tiny_model, tmp_path):
    flags = "--device cpu --threads 1 --max-model-len 160 --kv-cache-memory-bytes 32MiB"
    parsers = "--tool-call-parser llama3_json --reasoning-parser qwen3"
    with serving(tiny_model, *flags.split(), *parsers.split()) as server:
        checks = "--checks not_a_server_error --phases coverage,fuzzing --max-examples 150"
        bounds = "--seed 1 --request-timeout 60 --max-redirects 0 --generation-database none"
        arguments = f"{checks} {bounds} --suppress-health-check all --no-color".split()
        report = run(tmp_path, "schemathesis", "run", f"{server.url}/openapi.json", *arguments)
        # Most bodies that fit the whole schema are refused, and never reach the engine.
        schema = json.loads(server.ask("/openapi.json")[1], object_hook=with_plain_prompts)
        (tmp_path / "plain.json").write_text(json.dumps(schema))
        plain = (
            tmp_path / "plain.json",
            "--url",
            server.url,
            "--include-path-regex",
            "completions",
        )
        run(tmp_path, "schemathesis", "run", *map(str, plain), *arguments)
        answers = server.metric("vllm:request_success_total")
        print(report[report.index("SUMMARY") :], f"{answers:.0f} answers were generated")
        for route in ("/v1/responses", "/v1/messages", "/v1/messages/count_tokens"):
            label = f'handler="{route}",method="POST"'
            statuses = (f'{label},status="{kind}"' for kind in ("2xx", "4xx"))
            served, refused = (server.metric("http_requests_total", each) for each in statuses)
            print(f"{route}: {served:.0f} served, {refused:.0f} refused")
            assert served > 10 and refused > 10
        assert not server.metric("http_requests_total", "5xx")
        assert answers > 100 and "Traceback" not in server.log
        wait_until(server.is_idle)
