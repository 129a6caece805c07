"""LoRA adapters: reading one against a graph, and the slots that hold them on the device."""
