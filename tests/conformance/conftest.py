import collections
import sys

import pytest

from ampbridge.backend.discovery import is_installed, plugins
from ampbridge.conformance.harness import Harness
from ampbridge.conformance.plugin import offered_modes
from support import THOROUGH

GRAPHS = [
    ("tensorflow", "v1"),
    ("tensorflow", "xla"),
    ("paddle", "pir"),
    ("torch", "compile"),
    ("jax", "jit"),
]
IS_SIMULATED = "simulated_cuda" in sys.modules
SLOW_EAGERLY = {"jax", "tensorflow", "torch"} if IS_SIMULATED else {"jax", "tensorflow"}
SLOW_IN = {
    "test_no_growth_over_2000_steps": "tensorflow paddle torch jax",
    "test_a_long_window_is_summed_in_float32": "tensorflow paddle simulated jax",
    "test_the_average_follows_a_half_weight_in_float32": "tensorflow paddle simulated jax",
    "test_each_dialect": "tensorflow paddle simulated jax",
    "test_mindspore_bert_with_momentum_from_2_to_the_32": "tensorflow jax",
    "test_onnx_runtimes_eight_micro_batches": "tensorflow jax",
    "test_a_new_process_resumes_in_mid_window": "tensorflow paddle jax",
    "test_a_fault_at_any_line": "adamw simulated",
    "test_the_guide_runs": "torch tensorflow",
    "test_a_run_goes_on_as_if_it_had_not_been_diagnosed": "tensorflow jax",
    "test_a_run_without_masters_skips_and_resumes_bit_for_bit": "compile",
    "test_200_layers_with_many_overflows_take_few_passes": "tensorflow simulated jax",
    "test_dropout_inside_attention_is_not_taken_for_rounding_and_hides_none": "jax",
    "test_it_keeps_no_activations": "jax",
    "test_nvidias_recipe_in_a_static_graph": "xla compile pir jit",
    "test_any_sequence_of_actions_trains_as_a_plain_loop_does": "jax",
    "test_defaults_reach_the_floor_report_being_stuck_and_recover": "jax",
    "test_the_lists_choose_the_layers_and_set_up_says_which": "jax tensorflow simulated",
    "test_a_layer_whose_small_rows_vanish_is_kept_out": "jax tensorflow paddle simulated",
    "test_attentions_projections_are_judged_and_have_names_that_a_policy_takes": "jax tensorflow simulated",
    "test_a_decoder_that_is_tied_to_an_embedding_is_judged_by_the_loss": "tensorflow simulated",
    "test_errors_that_add_up_through_the_layers_are_told": "jax tensorflow paddle simulated",
    "test_a_healthy_batch_shows_each_layers_error": "jax tensorflow simulated",
}
"""Tests that take hundreds of steps or compile much, and where only `make test-full` runs them."""


def pytest_generate_tests(metafunc):
    if "graph_harness" in metafunc.fixturenames:
        installed = [name for name, framework in plugins().frameworks.items() if is_installed(framework)]
        wanted = metafunc.config.getoption("--ampbridge-backend") or installed
        pairs = [(name, mode) for name, mode in GRAPHS if name in wanted]
        pairs = [(name, mode) for name, mode in pairs if mode in offered_modes(metafunc.config, name)]
        metafunc.parametrize("graph_harness", pairs, indirect=True, ids="-".join)


@pytest.fixture
def graph_harness(request):
    backend, mode = request.param
    with plugins().workloads[backend].kit(mode) as kit:
        yield Harness(kit), backend


def is_slow(item):
    place = item.callspec.id.split("-") if hasattr(item, "callspec") else []
    place += ["simulated"] if IS_SIMULATED else []
    if {"simulated", "compile"} <= set(place):  # tests/plugins/torch/cuda compiles steps on that device.
        return True
    return bool(set(place) & set(SLOW_IN.get(item.originalname, "").split()))


def pytest_collection_modifyitems(config, items):
    """Building a graph takes seconds, so a test's cases are dealt out among a backend's modes.

    Each test starts the deal at the next mode, so all modes meet every feature. Every second case is left to
    `make test-full`, and the tests take turns in which. torch, whose eager mode is cheap, runs every case so, and
    compiles every eighth too.
    """
    if THOROUGH:
        return
    cases, spared = collections.defaultdict(dict), [item for item in items if is_slow(item)]
    for item in (item for item in items if hasattr(item, "callspec") and not is_slow(item)):
        params = item.callspec.params
        if "ampbridge_mode" in params or params.get("ampbridge_eager_mode", [""])[0] in SLOW_EAGERLY:
            backend, mode = params.get("ampbridge_mode") or params["ampbridge_eager_mode"]
            if not item.get_closest_marker("long"):
                cases[item.function, backend].setdefault(mode, []).append(item)
    for start, ((_, backend), by_mode) in enumerate(cases.items()):
        modes = list(by_mode.values())
        takes_turns = len(modes) > 2 or backend in SLOW_EAGERLY
        dealt, stride = (modes, len(modes)) if takes_turns else (modes[1:], 8)
        if takes_turns and len(modes[0]) > 1:
            half = start // len(modes) % 2
            spared += [item for in_mode in modes for item in in_mode[1 - half :: 2]]
            dealt = [in_mode[half::2] for in_mode in modes]
        for turn, in_mode in enumerate(dealt, start):
            spared += [item for index, item in enumerate(in_mode) if (index + turn) % stride]
    config.hook.pytest_deselected(items=spared)
    items[:] = [item for item in items if item not in spared]
