"""The native executor, and what the C++ refuses by itself."""

import gc
import signal
import threading

import attrs
import pytest
import torch

from hexinfer import HexinferError
from hexinfer.adapters.shared.native import _kernels
from hexinfer.ports import InputQuantization, KernelSettings, Norm, StepShape, Weight
from hexinfer.wiring import open_runtime

pytestmark = pytest.mark.native


@pytest.fixture
def runtime():
    torch.manual_seed(0)
    return open_runtime("cpu", KernelSettings(threads=3))


def test_a_program_mixes_native_and_reference_commands(runtime):
    reference = open_runtime("reference")
    buffers, commands = [torch.randn(5, 40)], []
    expected = buffers[0].double()
    for ops in (runtime, runtime, reference, runtime, open_runtime("cpu")):
        values = torch.randn(40, 40) / 6
        buffers.append(torch.zeros(5, 40))
        commands.append(
            ops.linear.bind(buffers[-2], ops.linear.pack([Weight(values=values)]), buffers[-1])
        )
        expected = expected @ values.double().T
    runtime.device.compile(commands).run(StepShape(5))
    torch.testing.assert_close(buffers[-1], expected.float())


def test_a_command_keeps_its_tensors_alive(runtime):
    out = torch.zeros(300, 64)
    command = runtime.linear.bind(
        torch.ones(300, 900), runtime.linear.pack([Weight(values=torch.ones(64, 900))]), out
    )
    del runtime
    gc.collect()
    command.run(StepShape(300))
    assert (out == 900).all()


def test_threads_may_share_a_runtime(runtime):
    weight = runtime.linear.pack([Weight(values=torch.ones(96, 64))])
    outs = [torch.zeros(9, 96) for _ in range(3)]

    def accumulate(step, out):
        command = runtime.linear.bind(torch.full((9, 64), step + 1.0), weight, out, residual=out)
        for _ in range(30):
            command.run(StepShape(9))

    threads = [threading.Thread(target=accumulate, args=pair) for pair in enumerate(outs)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [out.unique().tolist() for out in outs] == [[1920], [3840], [5760]]


def test_a_signal_stops_a_long_program_midway(runtime):
    weight = runtime.linear.pack([Weight(values=torch.ones(512, 512))])
    x, out, repeats = torch.full((256, 512), 1 / 512), torch.zeros(256, 512), 100_000
    command = runtime.linear.bind(x, weight, out, residual=out)
    program = runtime.device.compile([command] * repeats)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            program.run(StepShape(256))
    finally:
        signal.signal(signal.SIGALRM, before)
    assert out.max() < repeats
    out.zero_()
    command.run(StepShape(256))
    assert (out == 1).all()


def _shrunk():
    tensor = torch.zeros(4, 32)
    tensor.untyped_storage().resize_(16)
    return tensor


BAD_TENSORS = {
    "must have shape": lambda out: {"x": torch.zeros(4, 31)},
    "cannot be float16": lambda out: {"x": torch.zeros(4, 32).half()},
    "no tensor of torch.float64": lambda out: {"x": torch.zeros(4, 32).double()},
    "dense along": lambda out: {"x": torch.zeros(32, 4).T},
    "rows of out overlap": lambda out: {"out": torch.zeros(1, 32).expand(4, 32)},
    "x and out must not overlap": lambda out: {"x": out[1:]},
    "residual and out must not overlap": lambda out: {"residual": out[1:]},
    "on the CPU": lambda out: {"x": torch.zeros(4, 32, device="meta")},
    "past its storage": lambda out: {"x": _shrunk()},
    "norm's weight": lambda out: {"norm": Norm(torch.ones(16), 1e-6)},
    "has 3": lambda out: {"x": torch.zeros(3, 32)},
    r"rows\[1\] is 4": lambda out: {"rows": torch.tensor([0, 4], dtype=torch.int32)},
    r"rows\[0\] is -1": lambda out: {"rows": torch.tensor([-1, 0], dtype=torch.int32)},
}


@pytest.mark.parametrize("cause", BAD_TENSORS)
def test_a_bad_tensor_is_refused_with_its_cause(runtime, cause):
    weight, out = runtime.linear.pack([Weight(values=torch.eye(32))]), torch.zeros(4, 32)
    good = {"x": torch.ones(4, 32), "weight": weight, "out": out}
    with pytest.raises(HexinferError, match=cause):
        runtime.linear.bind(**good | BAD_TENSORS[cause](out)).run(StepShape(4, 0, 2))
    runtime.linear.bind(**good).run(StepShape(4))
    assert (out == 1).all()


@pytest.mark.parametrize(
    "lie",
    [
        {"outputs": 64},
        {"inputs": 64},
        {"inputs": -1},
        {"scales": torch.ones(8)},
        {"sums": None},
        {"rotation": 64},
        {"rotation": 3},
        {"panels": None},
        {"panels": None, "matmul": object()},
        {"scheme": InputQuantization(zero_point=300)},
    ],
    ids=lambda lie: "-".join(lie),
)
def test_the_module_trusts_nothing_in_a_packed_layer(runtime, lie):
    packed = runtime.linear.pack([Weight(values=torch.eye(32), quantize=True)])
    layer = attrs.evolve(packed.layers[0], **lie)
    x, out = torch.ones(1, abs(layer.inputs)), torch.zeros(1, layer.outputs)
    with pytest.raises(HexinferError):
        packed.executor.linear([layer], None, x, out, None, None, None)


def test_an_isa_that_the_processor_lacks_is_refused(monkeypatch):
    with pytest.raises(HexinferError, match="cannot run the mmx"):
        _kernels.Executor("mmx", 1)
    monkeypatch.setenv("HEXINFER_CPU_ISA", "mmx")
    with pytest.raises(HexinferError, match=r"HEXINFER_CPU_ISA.*portable"):
        open_runtime("cpu")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("isa", _kernels.usable_isas())
def test_every_16_bit_value_is_widened_exactly(isa, dtype):
    table = torch.arange(1 << 16).to(torch.int16).view(dtype)[None]
    out = torch.zeros(1, 1 << 16)
    _kernels.Executor(isa, 1).embed(torch.zeros(1, dtype=torch.int32), table, out).run(
        (1, 0, 0), False
    )
    torch.testing.assert_close(out, table.float(), rtol=0, atol=0, equal_nan=True)
