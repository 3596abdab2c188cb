"""The command's version and exit status."""

import contextlib
import io

import pytest

import ampbridge
from ampbridge.cli import main


def test_version(capsys, monkeypatch):
    monkeypatch.setattr(ampbridge, "__version__", "7.8.9")
    with pytest.raises(SystemExit) as stopped:
        main(["--version"])
    assert (stopped.value.code, capsys.readouterr().out) == (0, "ampbridge 7.8.9\n")


@pytest.mark.parametrize(
    "options",
    [
        *(
            "a missing",
            "a .",
            "a b --html a",
            "a b --tolerance -1",
            "a b --pair x",
            "a loop",
            "a b --json loop",
        ),
        pytest.param(f"a b --html {'x' * 300}", id="a long name to write"),
        pytest.param(f"a {'x' * 300}", id="a long name to read"),
    ],
)
def test_a_wrong_call_of_compare_exits_with_2(tmp_path, monkeypatch, capsys, options):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        (tmp_path / name).write_text("step,loss\n1,1\n")
    (tmp_path / "loop").symlink_to("loop")
    assert main(["compare", *options.split()]) == 2
    assert capsys.readouterr().err.startswith("ampbridge: ")
    assert (tmp_path / "a").read_text() == "step,loss\n1,1\n"


def test_a_surplus_argument_is_shown_as_text(capsys):
    with pytest.raises(SystemExit):
        main(["compare", "a", "b", "c\x1b[2J"])
    assert r"unrecognized arguments: c\x1b[2J" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_a_name_that_the_output_cannot_encode_is_escaped(tmp_path, encoding):
    log = tmp_path / "log"
    log.write_text("step,損 loss\n1,1\n", "utf-8")
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding)) as output:
        assert main(["compare", str(log), str(log)]) == 0
    assert rb"losses from '\u640d loss'" in output.buffer.getvalue()
