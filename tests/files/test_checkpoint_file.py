import os
import pickle
import signal
import textwrap
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from ampbridge import CheckpointError, DynamicScale, Policy, optim
from ampbridge.conformance.harness import assert_same_state, batches
from support import DATA, TUTORIAL, lay_out_plugins, python

POLICY = Policy(
    "float16", level="O2", loss_scale=DynamicScale(256, growth_interval=2), accumulate=2, ema_decay=0.9
)


def trained(harness, steps, seed=0):
    run = harness.network(POLICY, optim.AdamW(0.01), seed=seed)
    for batch in batches(steps, overflows=[2]):
        run.run(*batch)
    return run


def test_version_1_still_opens(harness):
    path = DATA / "formats" / "checkpoint-1.safetensors"
    run = trained(harness, 0, seed=1)
    run.amp.load(path)
    state = run.amp.state_dict()
    for name, array in load_file(path).items():
        np.testing.assert_array_equal(state[name], array, err_msg=name)
    assert run.run(*batches(1)[0]).applied


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    policy=st.builds(
        Policy,
        st.sampled_from(["float16", "bfloat16", "float32"]),
        level=st.just("O2"),
        master_weights=st.booleans(),
        loss_scale=st.sampled_from([4, DynamicScale(256, growth_interval=2, hysteresis=2, tolerance=0.3)]),
        accumulate=st.integers(1, 3),
        clip_norm=st.sampled_from([None, 0.1]),
        arithmetic=st.sampled_from(["native", "exact"]),
        ema_decay=st.sampled_from([None, 0.5]),
    ),
    optimizer=st.sampled_from([optim.SGD, lambda: optim.SGD(0.01, 0.9), optim.AdamW]),
    stop=st.integers(0, 11),
    overflows=st.sets(st.integers(0, 11), max_size=4),
)
def test_stopping_anywhere_changes_nothing(harness, tmp_path_factory, policy, optimizer, stop, overflows):
    path, data = tmp_path_factory.mktemp("run") / "state", batches(12, overflows)
    unbroken, resumed = (harness.network(policy, optimizer(), seed=seed) for seed in (0, 1))
    for index, batch in enumerate(data):
        if index == stop:
            unbroken.amp.save(path)
            resumed.amp.load(path)
        report = unbroken.run(*batch)
        if index >= stop:
            assert repr(resumed.run(*batch)) == repr(report)
    assert_same_state(unbroken.amp.state_dict(), resumed.amp.state_dict())


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


def zipped(path, good):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.pkl", pickle.dumps(Trap()))


def without_an_entry(path, good):
    path.write_bytes(good)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    save_file({k: v for k, v in load_file(path).items() if k != "scale/scale"}, path, metadata)


BAD_FILES = {
    "No such file": lambda path, good: None,
    "not a regular file": lambda path, good: path.mkdir(),
    "cut off": lambda path, good: path.write_bytes(b""),
    "cut off or damaged": lambda path, good: path.write_bytes(good[:-5]),
    "claims": lambda path, good: path.write_bytes(good[:100]),
    f"claims {2**62} bytes": lambda path, good: path.write_bytes((2**62).to_bytes(8, "little") + good[8:]),
    "checksum": lambda path, good: path.write_bytes(good[:-1] + bytes([good[-1] ^ 1])),
    "not a safetensors": lambda path, good: path.write_text("step,loss\n1,2.5\n"),
    "pickle": lambda path, good: path.write_bytes(pickle.dumps(Trap())),
    "zip": zipped,
    "not one that amp.save wrote": lambda path, good: save_file({"w": np.ones(1)}, path),
    "lacks the entry 'scale/scale'": without_an_entry,
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_by_name(harness, tmp_path, cause):
    trained(harness, 5).amp.save(tmp_path / "good")
    BAD_FILES[cause](tmp_path / "suspect", (tmp_path / "good").read_bytes())
    amp = trained(harness, 3, seed=1).amp
    before = amp.state_dict()
    with pytest.raises(CheckpointError, match=f"suspect: .*{cause}"):
        amp.load(tmp_path / "suspect")
    assert_same_state(before, amp.state_dict())


def test_a_later_version_and_an_impossible_scale_are_refused(harness):
    amp = trained(harness, 0).amp
    state = amp.state_dict()
    with pytest.raises(CheckpointError, match="version 99"):
        amp.load_state_dict({**state, "header": state["header"].replace('"version": 1', '"version": 99')})
    with pytest.raises(CheckpointError, match="scale is nan"):
        amp.load_state_dict({**state, "scale/scale": np.float32("nan")})


SAVER = """
    import resource, signal, sys
    import numpy as np, tinynet, ampbridge
    model = tinynet.Model({"w": tinynet.Parameter(np.ones(100_000))})
    amp = ampbridge.MixedPrecision(model, ampbridge.optim.SGD(), ampbridge.Policy("float16"))
    amp.save(sys.argv[1])
    model.parameters["w"].value += 1
    signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    amp.save(sys.argv[1])
"""


@pytest.mark.parametrize("fate", ["SIG_IGN", "SIG_DFL"], ids=["full disk", "killed"])
def test_an_interrupted_save_leaves_the_earlier_file_whole(tmp_path, fate):
    site, folder = lay_out_plugins(tmp_path / "site", tiny="ampbridge_tiny"), tmp_path / "run"
    folder.mkdir()
    done = python("-c", textwrap.dedent(SAVER), folder / "state", fate, path=[site, TUTORIAL])
    if fate == "SIG_DFL":
        assert done.returncode == -signal.SIGXFSZ
    else:
        assert "CheckpointError: Cannot write" in done.stderr
        assert os.listdir(folder) == ["state"]
    assert load_file(folder / "state")["weight/w"].tolist() == [1] * 100_000


def test_saving_keeps_a_link_and_the_files_permissions(harness, tmp_path):
    amp, real, link = trained(harness, 0).amp, tmp_path / "real", tmp_path / "latest"
    real.touch(0o640)
    link.symlink_to(real)
    amp.save(link)
    assert link.is_symlink()
    assert real.stat().st_mode & 0o777 == 0o640
    amp.load(real)
    with pytest.raises(CheckpointError, match="No such file"):
        amp.save(tmp_path / "missing" / "state")
