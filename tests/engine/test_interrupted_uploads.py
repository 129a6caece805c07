"""Inputs are sent only when they change, and Ctrl-C may come between the change and the sending."""

import itertools

import pytest

from hexinfer import LLM, SamplingParams
from hexinfer.adapters.shared.torch_device import TorchDevice, _CopiedMirror
from hexinfer.domain import Platform
from hexinfer.ports import Kernels
from support.adapters import FakeAdapter


class Interrupted(TorchDevice):
    """Its memory is apart from the host's. Ctrl-C comes just before or after one upload."""

    countdown = -1

    def mirror(self, rows, columns, dtype):
        return Mirror(self, self.zeros((rows, columns), dtype))

    def tick(self):
        self.countdown -= 1
        if self.countdown == -1:
            raise KeyboardInterrupt


class Mirror(_CopiedMirror):
    def __init__(self, device, tensor):
        super().__init__(tensor)
        self._device = device

    def upload(self, rows=None, columns=None):
        self._device.tick()
        super().upload(rows, columns)
        self._device.tick()


def one_of(*tokens, **settings):
    return SamplingParams(temperature=0, max_tokens=1, allowed_token_ids=tokens, **settings)


BEFORE = [one_of(1), one_of(2, 3, logit_bias={3: 100}), one_of(4), one_of(5)]
DURING = [one_of(6, logprobs=1), one_of(7, 8, 9, logit_bias={8: 100})]


@pytest.mark.parametrize(
    ("after", "expected"), [(BEFORE[:2], [1, 3]), ([one_of(10), DURING[1]], [10, 8])]
)
def test_the_next_step_has_nothing_of_an_interrupted_one(tiny_model, after, expected):
    device = Interrupted()
    adapter = FakeAdapter(Platform(name="fake"), lambda: Kernels(device=device))
    with LLM(tiny_model, adapters=[adapter]) as llm:

        def run(params):
            results = llm.generate([{"prompt_token_ids": [11]}] * len(params), params)
            return [result.outputs[0].token_ids[0] for result in results]

        for moment in itertools.count():
            assert run(BEFORE) == [1, 3, 4, 5]
            device.countdown = moment
            try:
                run(DURING)
                break
            except KeyboardInterrupt:
                assert run(after) == expected
            # A graph runs the rows that pad it too, and they must store nothing.
            [batch, *_] = llm.engine._runner._inputs.batches
            assert (batch.slots[len(after) :] == -1).all()
    assert moment > 8
