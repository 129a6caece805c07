"""Each op in float64 or exact integers, written apart from every adapter."""
