"""The suite catches each fault, as a user would run it, with pytest alone."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

HERE = Path(__file__).parent
# The contract that must fail each adapter, and words of the failure.
CAUGHT_BY = {
    "IgnoresTheLayout": ("test_store_rotates_and_caches_each_token_in_its_slot", "The cached key"),
    "DropsAKVScale": ("test_attend_matches_float64_on_a_mixed_batch", "Sequence 0's output"),
    "DropsAnInputScale": ("test_int8_parts_keep_their_own_schemes_at_ragged_sizes", "should be"),
    "Overruns": ("test_embed_copies_each_tokens_row", "wrote where it may not"),
    "Saturates": ("test_int8_sums_never_saturate", "should be 9290304"),
    "SumsInFloat": ("test_int8_sums_are_exact_beyond_what_float32_holds", "should be"),
    "RoundsHalfUp": ("test_int8_rounds_ties_to_even_and_saturates", "is 1, and should be 0"),
    "ScalesByOneShare": ("test_int8_shares_add_up_to_the_whole_layer", "should be"),
    "ReplaysStaleTables": ("test_replay_with_changed_inputs_equals_a_fresh_bind", "should be"),
    "LetsNaNIn": ("test_attend_matches_float64_on_a_mixed_batch", "is nan"),
    "SeesPastTheWindow": ("test_attend_matches_float64_at_any_shape", "Sequence 0's output"),
    "PicksPadding": ("test_a_padding_id_is_never_sampled", "It sampled 61"),
    "SkipsACut": ("test_sample_draws_the_token_that_its_settings_define", "min_p=0.1"),
    "TakesAnUndeclaredLayout": ("test_attention_refuses_whatever_it_does_not_declare", "HND"),
    "TakesAnUndeclaredDtype": ("test_attention_refuses_whatever_it_does_not_declare", "float16"),
}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """Each suite's failure messages. The sound adapter takes every one of those contracts."""
    report = tmp_path_factory.mktemp("broken") / "report.xml"
    chosen = [(suite, test) for suite, (test, _) in CAUGHT_BY.items()]
    chosen += [("Sound", test) for test in sorted({test for _, test in chosen})]
    options = ["--noconftest", "-o", "python_classes=*", "--tb=no", f"--junitxml={report}"]
    tests = [f"{HERE / 'broken_adapters.py'}::{suite}::{test}" for suite, test in chosen]
    subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *options, *tests],
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
    )
    found = {}
    for case in ElementTree.parse(report).iter("testcase"):
        messages = found.setdefault(case.get("classname").rpartition(".")[2], [])
        messages += [outcome.get("message") for outcome in case]
    return found


@pytest.mark.parametrize("adapter", CAUGHT_BY)
def test_the_suite_catches(failures, adapter):
    assert any(CAUGHT_BY[adapter][1] in message for message in failures[adapter])


def test_the_same_parts_without_a_fault_pass(failures):
    assert failures["Sound"] == []
