"""The suite: every contract, run over everything that the adapter declares."""

from collections.abc import Collection, Iterable
from typing import ClassVar

import attrs
import pytest

from ..domain import AttentionKind, DType, KVDType, Layout, WeightFormat, kv_dtype_refusal
from ..domain.dtypes import MODEL_DTYPES
from ..ports import Adapter
from .contracts.attention import AttentionContract
from .contracts.device import DeviceContract
from .contracts.encoder import EncoderContract
from .contracts.experts import ExpertsContract
from .contracts.gates import GatesContract
from .contracts.geglu import GegluContract
from .contracts.gelu_product import GeluProductContract
from .contracts.groups import GroupsContract
from .contracts.int8 import Int8Contract
from .contracts.int8_sums import Int8SumsContract
from .contracts.latent import LatentContract
from .contracts.linear import EmbedContract, LinearContract
from .contracts.lora import LoraContract
from .contracts.recurrent import RecurrentContract
from .contracts.refusals import RefusalContract
from .contracts.rms_norm import RMSNormContract
from .contracts.sample import SampleContract
from .contracts.scale import ScaleContract
from .contracts.turboquant import TurboQuantContract
from .harness.harness import Harness
from .harness.variants import Axis, Coverage, Variant, share

_KINDS = {
    Axis.LATENT_CACHES: (AttentionKind.MLA, AttentionKind.SPARSE_MLA),
    Axis.SPARSE_CACHES: (AttentionKind.SPARSE_MLA,),
}


class AdapterContract(
    DeviceContract,
    EmbedContract,
    LinearContract,
    Int8Contract,
    Int8SumsContract,
    GroupsContract,
    AttentionContract,
    TurboQuantContract,
    LatentContract,
    ExpertsContract,
    GegluContract,
    GeluProductContract,
    GatesContract,
    RecurrentContract,
    EncoderContract,
    LoraContract,
    RMSNormContract,
    ScaleContract,
    SampleContract,
    RefusalContract,
):
    """Subclass it under a name that starts with `Test`, and set `adapter`.

    The five collections narrow a run, say for an emulator. None means all that is declared.
    """

    adapter: ClassVar[Adapter]
    dtypes: ClassVar[Collection[DType | str] | None] = None
    """The model's dtypes: those of the weights and, unless they are float32, the activations."""
    kv_dtypes: ClassVar[Collection[KVDType | str] | None] = None
    layouts: ClassVar[Collection[Layout | str] | None] = None
    linear_backends: ClassVar[Collection[str] | None] = None
    attention_backends: ClassVar[Collection[str] | None] = None
    exhaustive: ClassVar[bool] = False
    """Runs each ragged size in every dtype and layout, and not in two of them by turns."""
    threads: ClassVar[int] = 2

    @pytest.fixture
    def harness(self, request: pytest.FixtureRequest) -> Harness:
        variant: Variant = request.param
        harness = Harness(self.adapter, variant, self.threads)
        facts = self.adapter.probe()
        for dtype in (KVDType(variant.dtype.value), variant.kv_dtype):
            if refusal := kv_dtype_refusal(dtype, facts):
                pytest.skip(refusal)
        if request.function.__name__ in vars(Int8Contract):
            harness.needs(WeightFormat.W8A8)
        return harness

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "harness" not in metafunc.fixturenames:
            return
        coverage: Coverage = getattr(metafunc.function, "coverage", Coverage())
        variants, runs = self._variants(coverage.axis), []
        for turn, (name, case) in enumerate((coverage.cases or {"": None}).items()):
            few = coverage.spread and not self.exhaustive
            for variant in share(variants, turn) if few else variants:
                values = (variant, case) if coverage.cases else (variant,)
                label = f"{variant.label(coverage.axis)}-{name}".rstrip("-")
                runs.append(pytest.param(*values, id=label))
        metafunc.parametrize(
            ["harness", "case"] if coverage.cases else ["harness"], runs, indirect=["harness"]
        )

    def _variants(self, axis: Axis) -> list[Variant]:
        platform = self.adapter.platform
        linears = _narrowed((each.name for each in platform.linear_backends), self.linear_backends)
        names = _narrowed((each.name for each in platform.backends), self.attention_backends)
        every = [
            Variant(
                dtype=dtype, linear_backend=linears[0], backend=backend, kv_dtype=kv, layout=layout
            )
            for backend in platform.backends
            if backend.name in names
            for dtype in MODEL_DTYPES
            if dtype in backend.dtypes and _within(dtype, self.dtypes)
            for kv in KVDType
            if kv in backend.kv_dtypes and _within(kv, self.kv_dtypes)
            for layout in backend.layouts
            if _within(layout, self.layouts)
        ]
        if not every:
            pytest.fail(f"{type(self).__name__} leaves nothing that {platform.name} declares.")
        kinds = _KINDS.get(axis, (AttentionKind.DENSE,))
        every = [variant for variant in every if variant.backend.kind in kinds]
        packed = axis is Axis.PACKED_CACHES
        every = [variant for variant in every if variant.kv_dtype.is_turboquant == packed]
        if axis not in (Axis.DTYPES, Axis.LINEAR) and platform.float32_activations:
            # The model's dtype then shows only in float weights.
            first = {variant.backend.name: variant.dtype for variant in reversed(every)}
            every = [variant for variant in every if variant.dtype is first[variant.backend.name]]
        if axis in (Axis.LINEAR, Axis.INT8):
            every = [attrs.evolve(each, linear_backend=name) for name in linears for each in every]
        if axis is Axis.FP8_CACHES:
            every = [variant for variant in every if variant.kv_dtype.uses_fp8]
        distinct: dict[str, Variant] = {}
        for variant in every[:1] if axis is Axis.ONCE else every:
            distinct.setdefault(variant.label(axis), variant)
        return list(distinct.values())


def _within(name: str, wanted: Collection[str] | None) -> bool:
    return wanted is None or name in wanted


def _narrowed(declared: Iterable[str], wanted: Collection[str] | None) -> list[str]:
    names = list(declared)
    if wanted is not None and (not wanted or set(wanted) - set(names)):
        pytest.fail(f"The suite is narrowed to {list(wanted)}, and the adapter declares {names}.")
    return [name for name in names if _within(name, wanted)]
