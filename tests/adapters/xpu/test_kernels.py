"""What the contracts leave open: exact rounding, hostile indices, alignment and the queue."""

import attrs
import pytest
import torch

from hexinfer.adapters.xpu import XpuAdapter
from hexinfer.domain import AttentionSpec, HexinferError, Layout
from hexinfer.ports import StepShape
from hexinfer.wiring import open_runtime
from support.sycl import ON_CPU, UNDER_TEST, CpuQueue
from support.triton_ops import Workload

SPEC = AttentionSpec(6, 2, 64)
KV_DTYPES = ["float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"]


def scene_of(spans, spec=SPEC, dtype=torch.float16, kv="float16", adapter=UNDER_TEST, **more):
    runtime = open_runtime(adapter)
    workload = Workload(runtime, spec, spans, dtype, kv, **more)
    workload.backend = runtime.attention["flash_attn"]
    return workload


def every_code(dtype):
    codes = torch.arange(256**dtype.itemsize)
    return codes.to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)


def assert_same(found, expected):
    torch.testing.assert_close(
        found.cpu().float(), expected.float(), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kv", KV_DTYPES)
def test_every_16_bit_value_is_stored_as_torch_would_round_it(device, dtype, kv):
    workload = scene_of([(256, 256)], AttentionSpec(1, 1, 256), dtype, kv)
    values, plane = every_code(dtype).view(256, 256), workload.cache.planes["value"]
    workload.bind_store(values.repeat(1, 3).to(plane.device)).run(workload.shape)
    largest = torch.finfo(plane.dtype).max
    expected = values.float().clamp(-largest, largest).to(plane.dtype)
    assert_same(workload.held("value", 0)[:, 0], expected)


@pytest.mark.parametrize("kv", ["fp8_e4m3", "fp8_e5m2"])
def test_every_fp8_code_is_read_exactly(device, kv):
    workload = scene_of([(1, 1)], AttentionSpec(1, 1, 256), kv=kv)
    plane = workload.cache.planes["value"]
    codes = every_code(plane.dtype)
    plane[0, 0, 0] = codes
    workload.bind_attend().run(workload.shape)
    assert_same(workload.out[0], codes.float().clamp(-65504, 65504))


@pytest.mark.parametrize("window", [None, 1000])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_a_long_context_among_many_short_ones_is_split_and_merged(device, size, window):
    spans = [(3, 1)] * 17 + [(4500, 1), (90, 37)] + [(20, 2)] * 17
    for each in (spans, spans[17:18]):
        workload = scene_of(each, AttentionSpec(5, 1, size, window), layout=Layout.HND)
        workload.bind_attend().run(workload.shape)
        assert workload.worst_error() < 1e-3


def test_a_chunk_is_attended_when_padding_makes_the_step_look_like_a_decode(device):
    workload = scene_of([(70, 3), (5, 1), (5, 1), (5, 1)])
    workload.batch.query_counts[2:] = 0
    workload.bind_attend().run(StepShape(4, 4))
    assert workload.out[4:].isnan().all()
    workload.spans, workload.queries, workload.out = (
        workload.spans[:2],
        workload.queries[:4],
        workload.out[:4],
    )
    assert workload.worst_error() < 1e-3


def test_tensors_too_misaligned_for_wide_loads_give_the_same_result(device):
    def shifted(tensor):
        return torch.cat((tensor[..., :1], tensor), -1)[..., 1:]

    workload = scene_of([(40, 9), (100, 1)])
    workload.bind_attend().run(workload.shape)
    expected, workload.queries, workload.out = (
        workload.out,
        shifted(workload.queries),
        shifted(workload.out * 0),
    )
    planes = {name: shifted(plane) for name, plane in workload.cache.planes.items()}
    workload.cache = attrs.evolve(workload.cache, planes=planes)
    workload.bind_attend().run(workload.shape)
    assert workload.out.equal(expected)


@pytest.mark.parametrize("bad", [-2, 1000, 2**31 - 1, -(2**31)])
@pytest.mark.parametrize("name", ["query_starts", "query_counts", "lengths", "block_tables"])
def test_an_entry_out_of_range_spoils_no_other_sequence(device, name, bad):
    workload = scene_of([(20, 4), (20, 1), (30, 5), (30, 1)])
    command = workload.bind_attend()
    command.run(workload.shape)
    expected = workload.out.clone()
    workload.out.zero_()
    getattr(workload.batch, name)[:2] = bad
    command.run(workload.shape)
    assert workload.out[5:].equal(expected[5:]) and not workload.out[:5].any()


@pytest.mark.parametrize("name", ["slots", "positions"])
def test_a_slot_or_position_out_of_range_stores_nothing(device, name):
    workload = scene_of([(3, 3)])
    keys = workload.cache.planes["key"]
    before, command = keys.clone(), workload.bind_store(keys.new_ones(3, 640))
    getattr(workload.batch, name).copy_(torch.tensor([16, 2**31 - 1, -2]))
    command.run(workload.shape)
    assert keys.equal(before)


def test_a_tensor_that_a_kernel_could_not_safely_use_is_refused(device):
    workload = scene_of([(3, 3)])
    out, shrunk = workload.out, workload.out.clone()
    shrunk.untyped_storage().resize_(16)
    misfits = {"is on meta": out.to("meta"), "overlap": out[:1].expand(3, -1), "storage": shrunk}
    for words, workload.out in misfits.items():
        with pytest.raises(HexinferError, match=words):
            workload.bind_attend()


def test_a_launch_returns_before_it_runs_on_the_queue_that_it_was_given(fake_xpu):
    queue = CpuQueue()
    adapter = attrs.evolve(ON_CPU, submit=lambda index, launch: launch(queue.address))
    workload = scene_of([(40, 9), (100, 1)], adapter=adapter)
    command = workload.bind_attend()
    queue.call("hold")
    try:
        command.run(workload.shape)
        untouched = bool(workload.out.isnan().all())
    finally:
        queue.call("release")
        queue.finish()
    assert untouched and workload.worst_error() < 1e-3


def test_a_queue_that_keeps_no_order_is_refused(fake_xpu):
    queue = CpuQueue(in_order=False)
    adapter = XpuAdapter(tensor_device="cpu", submit=lambda index, launch: launch(queue.address))
    workload = scene_of([(1, 1)], adapter=adapter)
    with pytest.raises(HexinferError, match="in-order queue"):
        workload.bind_attend().run(workload.shape)
