"""The scheduler on models with recurrent state, against a simulated cache."""

import random

import pytest

from hexinfer.domain.cache.resume import message_ends
from support.cache_world import World, random_world, run_random_events, text

STATE = 20


@pytest.mark.parametrize("seeds", [range(start, start + 60) for start in (0, 60)], ids=str)
def test_every_chunk_starts_from_its_own_prefix_no_block_leaks_and_none_starves(seeds):
    hits = preemptions = 0
    for seed in seeds:
        pick = random.Random(seed)
        world = random_world(pick, pick.choice(([None], [None], [4, None])), pick.randint(1, 5))
        run_random_events(world, pick)
        hits += world.scheduler.prefix_hits
        preemptions += world.scheduler.preemptions
    assert hits > 1000 and preemptions > 20


def test_messages_end_at_end_tokens_or_else_where_a_special_token_opens_the_next():
    end, role, words = -1, -2, text(20, 0)
    closed = [end, role, *words, end, role, *words, end, role]
    assert message_ends(closed, {end}, {end, role}) == (22, 44)
    assert message_ends([role, *words, role, role, *words, role], {end}, {end, role}) == (21, 43)


def world_of(spare_slots, tokens=512):
    """It has the blocks for one context, and for so many more states."""
    return World([None], 16, 1200, tokens, state=STATE, extra=spare_slots * STATE)


def test_a_snapshot_costs_no_step():
    world = world_of(9, tokens=1200)
    sequence = world.add(text(1100, 0), message_ends=[300, 700])
    world.step()
    assert len(sequence.tokens) == 1101
    for parting, hit in ((310, 288), (600, 512), (710, 688), (1050, 1024), (1100, 1088)):
        assert world.ask([*sequence.tokens[:parting], -1], message_ends=[300]).cache_hits == hit


def test_answers_to_one_prompt_compute_it_once_and_hold_up_no_other_request():
    world, group = world_of(9), object()
    for _ in range(3):
        world.add(text(401, 0), group=group)
    other = world.add(text(9, 1))
    world.step()
    assert other not in world.live
    world.drain()
    assert world.tokens_run == 401 + 1 + 1 + 9


def test_the_place_where_two_prompts_parted_is_kept_for_a_third():
    world = world_of(2)
    hits = [world.ask(text(200, 0) + text(100, seed)).cache_hits for seed in (1, 2, 3, 4)]
    assert hits == [0, 0, 192, 192]


def test_an_answer_that_was_cut_back_past_a_block_is_still_reused():
    world = world_of(4)
    first = world.ask(text(20, 0), 207)
    assert world.ask(first.tokens[:220] + text(8, 1)).cache_hits == 208


def test_a_long_answer_leaves_few_snapshots():
    world = world_of(50)
    world.ask(text(20, 0), 480)
    assert len(world.states) <= 5 * STATE


def test_with_room_for_one_state_a_sequence_overwrites_the_snapshot_that_it_starts_from():
    world = world_of(0)
    first = world.ask(text(1000, 0), 9)
    assert world.ask(first.tokens + text(150, 1)).cache_hits == 1008


def test_snapshots_make_no_sequence_give_up_its_blocks():
    world = World([None], 16, 320, 64, state=STATE, extra=2 * (STATE + 320 // 16))
    for seed in range(3):
        world.add(text(100, seed), 220)
    world.drain()
    assert (world.scheduler.preemptions, world.tokens_run) == (0, 3 * 319)


def test_many_short_requests_leave_a_long_conversation_cached_but_not_for_ever():
    world = world_of(2)
    turn = world.ask(text(1000, 0), 20).tokens
    for seed in range(1, 40):  # their states would fill the cache six times over
        world.ask(text(20, seed), 2)
    turn = world.ask(turn + text(8, 0), 2)
    assert turn.cache_hits >= 976, "it may lose its last answer"
    for seed in range(300):
        world.ask(text(100, seed), 2)
    assert not world.ask(turn.tokens).cache_hits


def test_questions_after_one_long_system_prompt_do_not_push_out_a_shorter_conversation():
    world, system = world_of(6), text(1000, 1)
    other = world.ask(text(410, 0))
    for seed in range(2, 9):
        question = world.ask(system + text(40, seed), 2, message_ends=[1000, 1036])
    assert question.cache_hits == 992
    assert world.ask(other.tokens + text(8, 2)).cache_hits == 400


def test_one_conversations_earlier_turns_do_not_push_out_anothers_last():
    world = world_of(6)
    other, turn = world.ask(text(410, 0), 5), text(600, 1)
    for seed in range(5):
        turn = world.ask(turn + text(20, seed), 20).tokens
    assert world.ask(other.tokens + text(8, 2)).cache_hits == 400
