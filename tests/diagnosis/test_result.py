"""On the tutorial's backend, which shows no layers, as one written against the first release does not."""

import io
import signal
from html.parser import HTMLParser

import numpy as np
import pytest

from ampbridge import AmpError, MixedPrecision, Policy, SettingError, optim
from ampbridge.conformance.harness import assert_same_state, batches

HOSTILE = "<script>alert(1)</script>\x1b[2J"
X, SLOPE = batches(1)[0]


def diagnose(run, *arrays, loss_fn=None):
    found = []
    run.kit.function(lambda *batch: found.append(run.amp.diagnose(loss_fn or run.loss_fn, *batch)) or {})(
        *arrays
    )
    return found[0]


@pytest.mark.parametrize(
    ("scale", "x", "slope", "cause", "dtype"),
    [
        (8, X, SLOPE, None, None),
        (2**30, X, SLOPE, "overflow", "float16"),
        (1, X * 1e6, SLOPE, "overflow", "bfloat16"),
        (1, X, SLOPE * 1e-9, "underflow", "float16"),
    ],
)
def test_a_backend_that_shows_no_layers_still_gets_a_cause_and_a_cure(harness, scale, x, slope, cause, dtype):
    run = harness.network(Policy("float16", loss_scale=scale))
    before, found = run.amp.state_dict(), diagnose(run, x, slope)
    assert (found.cause, found.policy and found.policy.dtype) == (cause, dtype)
    assert_same_state(run.amp.state_dict(), before)
    assert harness.network(found.policy or run.amp.policy).run(x, slope).applied


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links |= {value for name, value in attributes if name in ("src", "href")}

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def hostile(harness):
    kit, name = harness.kit, f"{HOSTILE}.w"
    model = kit.weights({name: np.ones((4, 2), np.float32)})
    amp = MixedPrecision(model, optim.SGD(), Policy("float16", loss_scale=2**30))
    found = []

    def loss_fn(x, slope):
        return kit.total(kit.matmul(x, kit.weight(model, name)), slope)

    kit.function(lambda *batch: found.append(amp.diagnose(loss_fn, *batch)) or {})(X, SLOPE)
    return found[0]


def test_a_layers_name_stays_text_on_the_page_and_in_a_terminal(hostile, tmp_path):
    hostile.html(tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text("utf-8"))
    assert hostile.layer == HOSTILE
    assert "script" not in page.tags
    assert page.links == {"#fault"}
    assert all(text in page.text for text in ("<script>alert(1)", "65504", "Policy('float16', loss_scale="))
    assert "\x1b" not in str(hostile) + page.text


def test_a_page_that_cannot_be_written_is_an_error_that_names_it(hostile, tmp_path):
    with pytest.raises(SettingError, match="Cannot write .*missing"):
        hostile.html(tmp_path / "missing" / "page.html")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_shown_on_a_terminal_only_and_is_wiped(harness, monkeypatch, is_terminal):
    monkeypatch.setattr("sys.stderr", stream := io.StringIO())
    stream.isatty = lambda: is_terminal
    diagnose(harness.network(Policy("float16", loss_scale=8)), X, SLOPE)
    shown = stream.getvalue()
    assert ("pass 2 of at most 20" in shown, shown.endswith("\r\x1b[K")) == (is_terminal, is_terminal)
    assert is_terminal or not shown


def test_ctrl_c_between_two_passes_stops_the_next(harness, mix_in):
    @mix_in
    class Interrupted:
        def unrounded(self):
            signal.raise_signal(signal.SIGINT)
            return super().unrounded()

    run, calls = harness.network(Policy("float16")), []
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        with pytest.raises(KeyboardInterrupt):
            diagnose(run, X, SLOPE, loss_fn=lambda *batch: calls.append(batch))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert calls == []


def test_wrong_calls_are_refused_by_cause(harness):
    run = harness.network(Policy("float16"))
    with pytest.raises(SettingError, match="must be the loss function"):
        run.amp.diagnose(3.0)
    with pytest.raises(SettingError, match="The loss"):
        run.amp.diagnose(lambda: "low")
    run.amp.export()
    with pytest.raises(AmpError, match="export"):
        run.amp.diagnose(run.loss_fn)
