"""The XPU adapter on the SYCL CPU device. `scripts/test-xpu` builds what this loads."""

import ctypes
import functools
import os

import attrs
import torch

from hexinfer.adapters.xpu import XpuAdapter
from hexinfer.adapters.xpu.queue import on_current_stream
from hexinfer.ports import Kernels

HAS_GPU = torch.xpu.is_available()


class CpuQueue:
    def __init__(self, in_order=True):
        self._library = ctypes.CDLL(os.environ["HEXINFER_TEST_CPU_QUEUE"])
        self._library.open_queue.restype = self._library.end_graph.restype = ctypes.c_void_p
        self.address, self._recording = self._library.open_queue(in_order), False
        assert self.address, "SYCL finds no CPU device."

    def call(self, name, *addresses):
        return getattr(self._library, name)(*map(ctypes.c_void_p, (self.address, *addresses)))

    def finish(self):
        if not self._recording:
            self.call("finish")

    def begin_graph(self):
        self._recording = True
        self.call("begin_graph")

    def end_graph(self):
        self._recording = False
        return self.call("end_graph")

    def replay(self, graph):
        self.call("replay", graph)
        self.finish()


@functools.cache
def cpu_queue(name):
    return CpuQueue()


def submit_and_wait(index, launch):
    """torch's CPU ops stand outside the queue's order, so they must find each launch finished."""
    on_current_stream(index, launch)
    cpu_queue("default").finish()


ON_CPU = XpuAdapter(tensor_device="cpu", submit=submit_and_wait)
UNDER_TEST = XpuAdapter() if HAS_GPU else ON_CPU


class AttentionOnly:
    """An XPU adapter's device and attention. Its other ops would be slow in the interpreter."""

    ports_version = 1
    platform = attrs.evolve(XpuAdapter.platform, ops=frozenset(), experts=False)

    def __init__(self, adapter=UNDER_TEST):
        self._open, self.probe = adapter.open, adapter.probe

    def open(self, settings):
        kernels = self._open(settings)
        attention = {"attention": kernels.attention, "latent_attention": kernels.latent_attention}
        return Kernels(device=kernels.device, **attention)
