import attrs
import pytest

from hexinfer.adapters.shared.host import host_facts
from hexinfer.domain import DeviceFacts, Footprint, Platform, estimate_graph_pool
from hexinfer.domain.units import GIB, MIB, format_bytes
from support.planning import (
    LLAMA_3B,
    LLAMA_8B,
    PROFILES,
    model_spec,
    plan_on,
    refusal,
    suggestions,
)

LARGE, MEDIUM = model_spec(LLAMA_8B), model_spec(LLAMA_3B)
XPU_GRAPHS = {"HEXINFER_XPU_ENABLE_GRAPH": "1"}


def noted(plan, words):
    return any(words in note for note in plan.notes)


def test_the_cache_is_what_the_other_terms_leave_in_whole_blocks():
    plan = plan_on("h100", LARGE)
    memory = plan.as_json()["memory"]
    others = sum(memory[term] for term in ("weights", "activations", "overhead", "graphs"))
    assert 0 <= memory["requested"] - others - memory["kv_cache"] < 16 * 131_072
    assert memory["kv_cache"] == plan.kv_tokens * 131_072
    assert memory["weights"] == pytest.approx(2 * 8_030_261_248, rel=1e-4)


@pytest.mark.parametrize(
    ("profile", "share"),
    [("h100", 0.92), ("mi300x", 0.92), ("arc-b580", 0.92), ("spacemit-k1", 0.5)],
)
def test_utilisation_defaults_by_the_kind_of_device(profile, share):
    memory = plan_on(profile).memory
    assert memory.requested.value == int(memory.total * share)


def test_the_cache_can_be_set_directly():
    plan = plan_on("h100", kv_cache_memory_bytes="1GiB", gpu_memory_utilization=0.01)
    assert plan.memory.kv_cache == GIB


def test_a_cache_larger_than_the_device_is_refused():
    message = refusal("spacemit-k1", kv_cache_memory_bytes="1TiB", max_model_len=64)
    assert "has 8.00 GiB to give" in message


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job", {"job/memory.max": 4 * GIB}),
        ("0::/job/step", {"job/memory.max": 4 * GIB, "job/step/memory.max": "max"}),
        ("0::/seen/from/the/host", {"memory.max": 4 * GIB}),
        (
            "5:cpu,cpuacct:/\n4:memory:/job",
            {"memory/job/memory.limit_in_bytes": 4 * GIB, "memory/memory.limit_in_bytes": 2**63},
        ),
    ],
    ids=["v2", "v2_parent", "v2_container", "v1"],
)
def test_a_cpus_total_is_the_lesser_of_its_ram_and_its_cgroup_limit(tmp_path, membership, files):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    write("proc/meminfo", f"MemTotal: {64 << 20} kB\nMemAvailable: {60 << 20} kB")
    write("proc/self/cgroup", membership)
    assert host_facts(root=tmp_path).total_memory == 64 * GIB
    for name, limit in files.items():
        write(f"sys/fs/cgroup/{name}", limit)
    target = (PROFILES["spacemit-k1"][0], host_facts(root=tmp_path))
    memory = plan_on(target, quantization="w8a8", max_model_len=512, max_num_seqs=1).memory
    assert memory.total == 4 * GIB and 2 * GIB <= memory.requested.value <= 0.9 * 4 * GIB


def test_a_default_shrinks_to_what_is_free_with_a_note():
    plan = plan_on("rtx3090", facts={"free_memory": 20 * GIB})
    assert plan.memory.requested.value == 20 * GIB and noted(plan, "shrinks to the 20.00 GiB")


def test_a_cpus_default_grows_for_a_3b_model_on_an_8_gb_board():
    plan = plan_on("spacemit-k1", MEDIUM)
    assert 6 * GIB < plan.memory.requested.value <= 0.9 * 8 * GIB and noted(plan, "has grown")


def test_a_cpus_default_does_not_grow_for_the_sake_of_a_long_context():
    plan = plan_on("spacemit-k1", MEDIUM, facts={"total_memory": 16 * GIB})
    assert plan.memory.requested.value == 8 * GIB and plan.max_model_len < MEDIUM.max_positions


def test_a_value_that_the_user_gave_does_not_bend():
    assert "4.00 GiB" in refusal("spacemit-k1", MEDIUM, gpu_memory_utilization=0.5)
    message = refusal("rtx3090", facts={"free_memory": 20 * GIB}, gpu_memory_utilization=0.92)
    assert "has 20.00 GiB to give" in message
    assert suggestions(message)[0] == {"gpu_memory_utilization": 0.81}


def test_the_cache_is_no_larger_than_the_sequences_can_fill():
    plan = plan_on("h200", max_num_seqs=3, max_model_len=100)
    assert (plan.kv_tokens, plan.full_sequences) == (3 * 112, 3)


def test_graphs_are_charged_on_nvidia_unless_they_are_off():
    assert plan_on("h100").memory.footprint.graphs > 0
    assert plan_on("h100", enforce_eager=True).memory.footprint.graphs == 0


@pytest.mark.parametrize(
    "target",
    [
        "mi300x",
        "arc-b580",
        "max-1550",
        (Platform(name="new", graphs_by_default=True), DeviceFacts(name="?", total_memory=9 * GIB)),
    ],
)
def test_graphs_cost_nothing_elsewhere_even_when_they_are_on(target):
    for measured in (None, Footprint(weights=GIB, activations=0, graphs=GIB)):
        plan = plan_on(target, environment=XPU_GRAPHS, measured=measured)
        assert plan.graphs and plan.memory.footprint.graphs == 0


def test_a_cpu_has_no_graphs():
    plan = plan_on("spacemit-k1", environment=XPU_GRAPHS)
    assert not plan.graphs and plan.memory.footprint.graphs == 0


@pytest.mark.parametrize(
    ("costs", "graphs", "total"),
    [([500, 200, 2], 50, 796), ([500, 200, 2], 1, 500), ([500, -30], 50, 500), ([], 50, 0)],
)
def test_graphs_share_one_pool(costs, graphs, total):
    assert estimate_graph_pool([cost * MIB for cost in costs], graphs) == total * MIB


def test_memory_freed_by_others_while_measuring_makes_no_term_negative():
    measured = Footprint(weights=2 * GIB, activations=GIB - 20 * GIB, graphs=-20 * GIB)
    plan = plan_on("h100", facts={"free_memory": 79 * GIB}, measured=measured)
    memory = plan.as_json()["memory"]
    assert min(memory.values()) == 0
    assert memory["weights"] + memory["kv_cache"] <= memory["requested"]


@pytest.mark.parametrize(
    "facts", [{"free_memory_error": "no sysman"}, {"free_memory": 0}, {"free_memory": 2**60}]
)
def test_a_useless_free_memory_query_gives_a_warning_and_a_budget_from_the_total(facts):
    plan = plan_on("arc-b580", facts={"total_memory": 30 * GIB, **facts})
    assert plan.memory.requested.value == int(0.92 * 30 * GIB) and noted(plan, "free-memory query")


def test_with_no_length_given_the_context_is_fitted_in_whole_blocks_with_a_note():
    plan = plan_on("l4", LARGE, block_size=48)
    assert plan.max_model_len % 48 == 0 and 0 <= plan.kv_tokens - plan.max_model_len <= 48
    assert noted(plan, f"cut from 131072 to {plan.max_model_len}")
    assert not plan_on("h200", LARGE).notes


@pytest.mark.parametrize(("profile", "model"), [("l4", LARGE), ("spacemit-k1", MEDIUM)])
def test_a_given_length_that_does_not_fit_is_refused_with_the_figures(profile, model):
    fitted = plan_on(profile, model)
    message = refusal(profile, model, max_model_len=100_000)
    assert f"needs {format_bytes(100_000 * fitted.kv_bytes_per_token)}" in message
    assert " leaves " in message and f"that fits is {fitted.max_model_len}." in message
    assert suggestions(message)[0] == {"max_model_len": fitted.max_model_len}
    refusal(profile, model, max_model_len=fitted.max_model_len + 1)


def test_only_a_gpu_is_told_to_raise_its_utilisation():
    options = {"max_model_len": 30_000, "gpu_memory_utilization": 0.4}
    assert "--gpu-memory-utilization" in refusal("t4", **options, dtype="float32")
    assert "--gpu-memory-utilization" not in refusal("spacemit-k1", **options)


def test_a_length_past_the_models_positions_is_refused():
    short = attrs.evolve(LARGE, max_positions=512)
    assert suggestions(refusal("h100", short, max_model_len=513)) == [{"max_model_len": 512}]
