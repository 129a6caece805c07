"""What the contracts run on: an opened adapter, guarded tensors and paged caches."""
