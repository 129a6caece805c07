"""What the SYCL kernels serve."""

from ...domain.dtypes import DType, KVDType, Layout
from ...domain.platform.declaration import AttentionBackendSpec

FLASH_ATTENTION = AttentionBackendSpec(
    name="flash_attn",
    dtypes=(DType.FLOAT16, DType.BFLOAT16),
    kv_dtypes=(KVDType.FLOAT16, KVDType.BFLOAT16, KVDType.FP8_E4M3, KVDType.FP8_E5M2),
    layouts=(Layout.NHD, Layout.HND),
    max_head_size=256,
)
