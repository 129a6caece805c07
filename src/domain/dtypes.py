"""Number formats and cache layouts, by name, so that planning needs no tensor library."""

from enum import StrEnum


class DType(StrEnum):
    """An element type. Each value is also torch's name for it."""

    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FP8_E4M3 = "float8_e4m3fn"
    FP8_E5M2 = "float8_e5m2"
    INT8 = "int8"
    UINT8 = "uint8"
    INT32 = "int32"

    @property
    def size(self) -> int:
        if self in (DType.FLOAT32, DType.INT32):
            return 4
        return 2 if self in (DType.FLOAT16, DType.BFLOAT16) else 1


MODEL_DTYPES = (DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16)


class KVDType(StrEnum):
    """How the cache stores keys and values."""

    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FP8_E4M3 = "fp8_e4m3"
    FP8_E5M2 = "fp8_e5m2"
    INT8_PER_TOKEN_HEAD = "int8_per_token_head"
    TURBOQUANT_K8V4 = "turboquant_k8v4"
    TURBOQUANT_4BIT_NC = "turboquant_4bit_nc"
    TURBOQUANT_K3V4_NC = "turboquant_k3v4_nc"
    TURBOQUANT_3BIT_NC = "turboquant_3bit_nc"

    @property
    def is_turboquant(self) -> bool:
        return self.startswith("turboquant_")

    @property
    def uses_fp8(self) -> bool:
        return self in (KVDType.FP8_E4M3, KVDType.FP8_E5M2, KVDType.TURBOQUANT_K8V4)


DENSE_KV_DTYPES = tuple(dtype for dtype in KVDType if not dtype.is_turboquant)


class Layout(StrEnum):
    """The order within a block: NHD is [token, head, dim] and HND is [head, token, dim]."""

    NHD = "NHD"
    HND = "HND"
