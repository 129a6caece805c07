"""The `gptq` and `awq` methods, whose settings GPTQModel has merged."""

from collections.abc import Callable

import attrs

from ...dtypes import DType
from ...json_fields import Fields
from .schemes import Quantization, Scheme, modules_pattern
from .tiles import Tiled, integer_format, read_group

_GROUP_SIZE = 128


@attrs.frozen(kw_only=True)
class GPTQ(Tiled):
    """`qweight` is packed along the inputs and `qzeros` along the outputs. `g_idx` is the order."""

    decoder = "gptq"

    ordered: bool
    zeros_less_one: bool
    """The first version of the format stores each zero point less 1."""


@attrs.frozen(kw_only=True)
class AWQ(Tiled):
    """`qweight` and `qzeros` are both packed along the outputs, interleaved."""

    decoder = "awq"


def read_gptq(config: Fields) -> Quantization:
    return _read("gptq", config, _gptq)


def read_awq(config: Fields) -> Quantization:
    return _read("awq", config, _awq)


def _gptq(config: Fields) -> GPTQ:
    bits, tile = config.count("bits"), read_group(config, _GROUP_SIZE)
    if bits not in (2, 3, 4, 8):
        raise config.refusal("bits", "must be 2, 3, 4 or 8")
    key = "checkpoint_format" if config.has("checkpoint_format") else "format"
    return GPTQ(
        format=integer_format(bits, tile, symmetric=config.flag("sym", True), scales=DType.FLOAT16),
        tile=tile,
        ordered=config.flag("desc_act", False) and tile.inputs > 0,
        zeros_less_one=config.choice(key, ("gptq", "gptq_v2"), "gptq") == "gptq",
    )


def _awq(config: Fields) -> AWQ:
    if config.count("bits", 4) != 4:
        raise config.refusal("bits", "must be 4")
    config.choice("version" if config.has("version") else "format", ("gemm",), "gemm")
    if config.raw("backend") == "llm-awq":
        raise config.refusal("backend", "must be one that stores the gemm layout")
    tile = read_group(config, _GROUP_SIZE)
    return AWQ(format=integer_format(4, tile, symmetric=False, scales=DType.FLOAT16), tile=tile)


def _read(name: str, config: Fields, scheme: Callable[[Fields], Scheme]) -> Quantization:
    config.choice("pack_dtype", ("int32",), "int32")
    for settings in (config, config.section("meta")):
        for key in ("is_marlin_format", "rotation", "adapter"):
            if settings.raw(key):
                raise settings.refusal(key, "must be left out: it is not supported")
    # Patterns with settings of their own, or with none after a minus sign.
    targets: list[tuple[str, Scheme | None]] = []
    for rule in (dynamic := config.section("dynamic")):
        own = Fields({**config, **dynamic.section(rule)}, dynamic.source)
        pattern = rule[2:] if rule.startswith(("+:", "-:")) else rule
        targets.append((f"re:{pattern}", None if rule.startswith("-:") else scheme(own)))
    floats = config.texts("modules_to_not_convert")
    if not config.flag("lm_head", False):
        floats += ("lm_head",)
    return Quantization(
        name=name,
        targets=(*targets, ("Linear", scheme(config))),
        ignore=(modules_pattern(floats),) if floats else (),
    )
