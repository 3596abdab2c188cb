"""Wherever an interrupt strikes while wrappers go on or come off, they are all off afterwards."""

import gc
import sys
import threading

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from ampbridge import MixedPrecision, Policy, optim
from ampbridge_paddle.private import guards
from plugins.paddle.support import fits_half, long_unless, normal

FILES = (
    "scopes.py",
    "patching.py",
    "interception.py",
    "ampbridge_paddle/backend.py",
    "ampbridge_paddle/gradients.py",
)


def entry_points():
    owners = (paddle._C_ops, F, paddle, paddle.Tensor, paddle.pir.Value, nn.Layer, paddle.optimizer.Optimizer)
    return [dict(vars(owner)) for owner in owners], guards.GUARD.__code__, paddle.is_grad_enabled()


def traced(work, on_line):
    def trace(frame, event, _):
        if event == "line":
            on_line((frame.f_code, frame.f_lineno))
        return trace if frame.f_code.co_filename.endswith(FILES) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)


def interrupted_at(number):
    lines = iter(range(10**9))

    def on_line(_):
        if next(lines) == number:
            raise KeyboardInterrupt

    return on_line


@pytest.mark.parametrize("stride", [long_unless(True, 29), long_unless(False, 3)])
@pytest.mark.parametrize("in_parts", [False, True])
def test_an_interrupt_leaves_nothing_on(in_parts, stride):
    model, x = nn.Linear(4, 4), paddle.to_tensor(normal(4, 4))
    amp = MixedPrecision(model, optim.SGD(0.0), Policy("float16", level="O2", loss_scale=1))

    def loss_fn():
        with paddle.amp.auto_cast(enable=False):
            y = model(x)
        return model(y).mean(), model(x)

    def in_a_loop():
        with amp.autocast():
            loss = loss_fn()[0]
        amp.backward(loss)
        amp.update()

    work, lines = in_a_loop if in_parts else lambda: amp.step(loss_fn), []
    work()
    gc.collect()  # A step runs a few lines for each other run, and those must not vanish meanwhile.
    before, state, plain = entry_points(), amp.state_dict(), model(x).numpy()
    traced(work, lines.append)
    # Each line at its first and its last visit, and a sample of the visits between them.
    ends = {n for order in (1, -1) for n in {line: n for n, line in list(enumerate(lines))[::order]}.values()}
    for number in sorted(ends)[:: stride // 3] + list(range(0, len(lines), stride * 5)):
        with pytest.raises(KeyboardInterrupt):
            traced(work, interrupted_at(number))
        if amp.awaits_update:
            amp.update()
        assert entry_points() == before, lines[number]
        np.testing.assert_array_equal(model(x).numpy(), plain)
        amp.load_state_dict(state)
        outputs = []
        # In another thread, which would wait for ever if this one had kept a lock.
        thread = threading.Thread(target=lambda o=outputs: o.append(amp.step(loss_fn).extras), daemon=True)
        thread.start()
        thread.join(20)
        assert [fits_half(y.numpy()) for y in (*outputs, amp.step(loss_fn).extras)] == [True, True]
