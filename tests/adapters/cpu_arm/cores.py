"""The ISAs that each of the emulator's cores should be offered, the fastest first."""

OFFERED = {
    "cortex-a53": ["neon", "portable"],
    "cortex-a72": ["neon", "portable"],
    "cortex-a76": ["neon_dotprod", "neon", "portable"],
    "neoverse-n1": ["neon_dotprod", "neon", "portable"],
    "neoverse-v1": ["neon_i8mm", "neon_dotprod", "neon", "portable"],
    "neoverse-n2": ["neon_i8mm", "neon_dotprod", "neon", "portable"],
}
