import itertools

from hexinfer.domain import StepLimits
from hexinfer.domain.scheduling.scheduler import Scheduler
from hexinfer.domain.scheduling.sequence import TokenSequence


def scheduler(*sequences):
    made = Scheduler(64, 4, StepLimits(tokens=32, sequences=4), lora_slots=1)
    for sequence in sequences:
        made.add(sequence)
    return made


def sequence(lora, new_tokens=3):
    return TokenSequence([1], 1 + new_tokens, lora=lora)


def step(scheduler):
    """The adapter of each sequence that ran."""
    ran = [chunk.sequence for chunk in scheduler.schedule()]
    for each in ran:
        each.tokens.append(1)
        each.in_flight -= 1
        if each.length == each.max_length:
            scheduler.remove(each)
    return [each.lora for each in ran]


def test_a_sequence_that_waits_for_a_slot_holds_up_no_other():
    queue = scheduler(*map(sequence, ["a", "b", None, "a"]))
    assert [step(queue) for _ in range(4)] == [[None, "a", "a"]] * 3 + [["b"]]


def test_a_stream_of_one_adapter_starves_no_other():
    queue = scheduler(sequence("a"), sequence("b"))
    for steps in itertools.count():
        queue.add(sequence("a"))
        if "b" in (ran := step(queue)):
            break
        assert steps < 8
    assert ran == ["b"]
