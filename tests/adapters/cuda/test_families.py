"""Every built-in family on the GPU. What does not depend on the device is tested on a CPU."""

from support.families import DENSE, MIXTURES, contract


def on_cuda(model_type):
    suite = contract(model_type)
    suite.device = "cuda"
    suite.test_the_batch_the_chunk_and_the_isa_change_no_bit = None
    suite.test_each_setting_is_honoured_or_refused_by_name = None
    return suite


globals().update({suite.__name__: suite for suite in map(on_cuda, [*DENSE, *MIXTURES])})
