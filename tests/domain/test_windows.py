"""The scheduler on models with windows, against a simulated cache that remembers what it holds."""

import random

import pytest

from support.cache_world import World, random_world, run_random_events, text

FIVE_TO_ONE = [16] * 5 + [None]
WINDOWS = ([5], [1, None], [4, 4, None], [3, 9, 9, None, None], [7] * 5 + [None])


@pytest.mark.parametrize("seeds", [range(start, start + 50) for start in (0, 50, 100)], ids=str)
def test_no_window_loses_a_key_no_block_leaks_and_no_sequence_starves(seeds):
    hits = preemptions = 0
    for seed in seeds:
        pick = random.Random(seed)
        world = random_world(pick, pick.choice(WINDOWS))
        run_random_events(world, pick)
        hits += world.scheduler.prefix_hits
        preemptions += world.scheduler.preemptions
    assert hits > 1000 and preemptions > 20


def roomy(extra, windows=FIVE_TO_ONE, tokens=16, step=None):
    """It has the blocks for one context, and `extra` more."""
    return World(windows, block_size=4, context=512, tokens=tokens, step=step, extra=extra)


@pytest.fixture(params=[FIVE_TO_ONE, [16]], ids=["five windows to one global", "windows alone"])
def tight(request):
    return roomy(0, request.param)


def test_a_next_turn_goes_on_from_the_answers_end(tight):
    first = tight.ask(text(375, 0), 50)
    assert tight.ask(first.tokens + text(8, 1)).cache_hits == 424


def test_another_question_about_a_document_goes_on_from_the_documents_end(tight):
    document = text(475, 0)
    tight.ask(document + text(10, 1), 5)
    for seed in (2, 3):
        assert tight.ask(document + text(10, seed), 5).cache_hits == 472


def test_answers_to_one_long_prompt_compute_it_once(tight):
    for _ in range(3):
        tight.add(text(401, 0))
    tight.drain()
    assert tight.tokens_run == 401 + 1 + 1


def test_a_turn_that_drops_a_long_answer_goes_on_from_the_prompts_end():
    world, prompt = roomy(40), text(125, 0)
    world.ask(prompt, 250)
    assert world.ask(prompt + text(8, 1)).cache_hits == 124


def test_a_question_longer_than_the_window_goes_on_from_an_earlier_resume_point():
    world, document = roomy(25), text(440, 0)
    world.ask(document + text(60, 1))
    assert world.ask(document + text(60, 2)).cache_hits == (499 - 4 * 16) // 4 * 4


def test_what_one_prompt_passes_does_not_push_out_anothers_resume_points():
    world = roomy(220)
    first = world.ask(text(250, 0), 3)
    world.ask(text(500, 1))  # its windows pass 600 blocks, and the pool has 418
    assert world.ask(first.tokens + text(8, 2)).cache_hits == 252


def test_the_place_where_two_prompts_parted_is_kept_for_a_third():
    world = roomy(100)
    hits = [world.ask(text(80, 0) + text(375, seed)).cache_hits for seed in (1, 2, 3, 4)]
    assert hits == [0, 0, 80, 80]


@pytest.mark.parametrize(("extra", "chunk"), [(0, 16 + 16 + 8 + 2 * 4), (300, 128)])
def test_a_chunk_is_longer_than_the_assured_one_only_where_blocks_are_free(extra, chunk):
    world = roomy(extra, tokens=128, step=8)
    sequence = world.add(text(511, 0))
    world.step()
    assert sequence.computed == chunk
    world.drain()
