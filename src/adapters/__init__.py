"""Implementations of the ports. All are private: reach them through `hexinfer.wiring`."""
