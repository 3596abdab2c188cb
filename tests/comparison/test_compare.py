"""Loss logs as people save them, and the page."""

import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from ampbridge import AmpError
from ampbridge.cli import main
from ampbridge.comparison.logs import tables
from ampbridge.comparison.logs.columns import LogOptions, read_log
from support import DATA, TUTORIAL, lay_out_plugins, python


@pytest.fixture
def read(tmp_path):
    def run(content, **options):
        (tmp_path / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_log(str(tmp_path / "log"), LogOptions(**options))[0]

    return run


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Of two logs, each a text or its losses."""
    monkeypatch.chdir(tmp_path)

    def run(a, b, *options):
        for name, log in (("a", a), ("b", b)):
            rows = () if isinstance(log, str) else enumerate(np.asarray(log).tolist(), 1)
            text = log if isinstance(log, str) else "step,loss\n" + "".join(f"{i},{x}\n" for i, x in rows)
            Path(name).write_text(text, "utf-8")
        status = main(["compare", "a", "b", "--json", "out.json", "--html", "out.html", *options])
        result = json.loads(Path("out.json").read_text())
        assert status == (0 if result["match"] else 1)
        return result

    return run


FORMS = {
    "plain": "step,loss\n1,2.5\n2,0.125\n",
    "semicolons": "Step;LOSS\r\n1;2,5\r\n2;0,125\r\n",
    "quoted commas": '"step","loss"\n"1","2,5"\n"2","1,25E-1"\n',
    "title": "Loss, run 3\nsaved on Monday\n\nstep\tloss\n\n1\t2.5\n\t\n2\t0.125\n",
    "title with cells": "Training loss;;\n;;\nstep;loss;note\n1;2,5;a, b\n2;0,125;\nTotal;2,625;\n",
    "aligned": "  iter   loss\n     1    2.5\n     2  0.125\n",
    "one column": "Training loss\n2,5\n0,125\n",
    "fenced": "```csv\nstep,loss\n1,2.5\n2,0.125\n```\n",
    "trailing commas": "step,loss,\n1,2.5,\n2,0.125,,\n",
    "trailing commas below the header": "step,loss\n1,2.5,\n2,0.125,\n",
    "json with trailing commas": '{"step": 1, "loss": 2.5,},\n{"step": 2, "loss": 0.125},\n',
    "full-width": "step,loss\n\uff11,\uff12\uff0e\uff15\n\uff12,\uff10.\uff11\uff12\uff15\n",
    "bare": "2.5\n0.125",
    "lightning": "epoch,step,train_loss,val_loss\n0,1,2.5,\n0,1,,9\n0,2,0.125,\n",
    "tensorboard": "Wall time,Step,Value\n1.7e9,1,2.5\n1.7e9,2,0.125\n",
    "steps within epochs": "epoch,step,loss\n0,0,2.5\n1,0,0.125\n",
    "newest first": "step,loss\n2,0.125\n1,2.5\n",
    "header again": 'step,loss\n1,"tensor(2.5000, grad_fn=<Mean>)"\nstep,loss\n2,0.125\n',
    "utf-16": "step\tloss\n1\t2.5\n2\t0.125\n".encode("utf-16"),
    "marked": "sep=;\nstep;loss\n1;2.5\n2;0.125\n".encode("utf-8-sig"),
    "json": '{"step": 1, "loss": 2.5}\n\n{"step": 1, "eval_loss": 9}\n{"step": 2, "loss": "0.125"}\n{"st',
    "nested": 'start\n{"Step": 1, "metrics": {"loss": 2.5}}\n{"Step": 2, "metrics": {"loss": 0.125}}\n',
    "printed": "{'loss': 2.5, 'epoch': 0.1}\n{'loss': 0.125, 'epoch': 0.2}\n",
    "trainer": json.dumps({"log_history": [{"step": 1, "loss": 2.5}, {"step": 2, "loss": 0.125}]}, indent=1),
    "trainer's summary": '{"step": 1, "loss": 2.5}\n{"step": 2, "loss": 0.125}\n{"step": 2, "train_loss": 1}',
}


@pytest.mark.parametrize("form", FORMS)
def test_one_log_in_many_forms(read, form):
    curve = read(FORMS[form])
    assert (curve.steps.tolist(), curve.losses.tolist()) == ([1, 2], [2.5, 0.125])


@pytest.mark.parametrize(
    "content", ["loss;x\nNaN;1\n-Inf;1\n1,5;1", '{"loss": NaN}\n{"loss": -inf}\n{"loss": 1.5}']
)
def test_losses_that_are_not_finite(read, content):
    np.testing.assert_array_equal(read(content).losses, [np.nan, -np.inf, 1.5])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (" \n", "empty"),
        ("step,loss\n", "holds no value"),
        ("1,2.5\n2,2.4\n", "no header"),
        ("step,g_loss,d_loss\n1,2,3\n", "'g_loss', 'd_loss' could be the loss"),
        ("step,loss,loss\n1,2,3\n", "two columns"),
        ("step,loss\n1,2,5\n", "line 2 has 3 cells"),
        ("step;loss\n1;1,234\n", "'1,234' on line 2.*--decimal"),
        ("step;loss\n1;0,5\n2;0.4\n", "line 3"),
        ("step,loss\n1,2\n2,oops\n", "line 3 has 'oops'"),
        ("step,loss\n1,2\n2,1\n1,2\n", "step 1 appears twice, on lines 2 and 4"),
        ("step,loss\n1,2\n,1\n", "line 3 has a loss, but no whole number"),
        ('{"loss": 1}\n{"loss": }\n', "line 2 is not JSON"),
        ('{"loss": true}\n', "line 1 has True"),
        ('{"loss": [1, 2]}\n', "not a number"),
        ('{"loss": 1, "x": ' + "[" * 40 + "]" * 40 + "}", "limit of 32"),
        ('{"loss": ' + "[" * 100_000, "limit of 32"),
        (b"\x80\x04\0\0", "not text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unusable_log_gets_its_cause(read, content, cause):
    with pytest.raises(AmpError, match=cause):
        read(content)


def test_options_settle_what_is_ambiguous(read):
    assert read("loss;x\n1,234;1\n", decimal=",").losses.tolist() == [1.234]
    assert read("loss;x\n1,234;1\n", decimal=".").losses.tolist() == [1234]
    assert read("g,d\n1,2\n", loss_columns=["other", "D"]).losses.tolist() == [2]
    assert read("step,loss\n5,2\n5,1\n", step_columns=["none"]).steps.tolist() == [1, 2]
    assert read("step;loss\n500;0,5\n1.000;0,4\n").steps.tolist() == [500, 1000]
    assert read("loss;scale\n0,5;65.536\n0,4;512\n").scales.tolist() == [65536, 512]


def test_the_limit_of_size(read, monkeypatch):
    monkeypatch.setattr(tables, "LARGEST_FILE", 10)
    with pytest.raises(AmpError, match="larger than the limit"):
        read(FORMS["plain"])


def test_drift_matches_and_a_leap_does_not(compare):
    losses = np.linspace(3, 1, 300)
    drift = np.random.default_rng(0).normal(size=300) * np.linspace(1e-6, 1e-3, 300)
    assert compare(losses, losses + drift)["match"]
    assert compare(losses, losses.round(2))["match"]
    assert compare(losses, losses + drift, "--tolerance", "0")["first_difference"]["step"] == 1
    leap = losses + 0.002 * (np.arange(300) >= 200)
    assert compare(losses, leap)["first_difference"]["step"] == 201
    assert compare(losses, leap, "--tolerance", "0.01")["match"]
    assert compare([1, 0.9], [1, 0.8])["summary"][1] == "The loss is 0.9 in A and 0.8 in B."


def test_amplified_rounding_in_logs_has_a_horizon_and_a_bias_has_none(compare):
    losses, steps = np.linspace(3, 1, 400), np.arange(400)
    growth = np.minimum(1e-5 * 1.05**steps, 0.1)
    drifted = losses + growth * np.random.default_rng(0).normal(size=400)
    result = compare(losses, drifted)
    assert result["match"]
    assert 150 < result["horizon"]["step"] < 200
    assert compare(losses, losses + growth)["horizon"] is None
    assert not compare(losses, losses + growth)["match"]
    assert not compare(losses, drifted, "--tolerance", "0.03")["match"]
    assert "mean" in compare(losses, drifted + 0.6 * (steps > 300))["first_difference"]["what"]
    assert compare(losses, np.where(steps == 300, np.nan, drifted))["first_difference"]["step"] == 301


@pytest.mark.parametrize(
    ("a", "b", "summary"),
    [
        ([np.nan] * 2, [np.nan] * 2, "No match: no loss is finite"),
        ([1, np.nan], [1, np.nan], "Match"),
        ([1, np.inf], [1, 2], "step 2, stage forward"),
        ([3, 2, 1], [3, 2], "step 3, stage length"),
        ([3, 2, 1], "step,loss\n1,3\n3,1\n4,1\n5,1", "step 2, stage length"),
        ([3, 2, 1], "step,loss\n0,3\n1,2\n2,1", "Match: 3 steps"),
        ([5, 4, 3, 2, 1], "step,loss\n2,4\n4,2", "Match: 2 steps"),
        ("loss,skipped\n1,no\n1,no", "loss,skipped\n1,false\n1,TRUE", "step 2, stage scale"),
        ("loss,skipped\n1,1", "loss,skipped\n1,1", "every step was skipped"),
        ("loss,scale\n1,6.55e4\n1,65536", "loss,loss_scale\n1,65536\n1,32768", "step 2, stage scale"),
    ],
)
def test_verdicts(compare, a, b, summary):
    assert summary in compare(a, b)["summary"][0]


def test_a_million_steps_give_a_small_page(compare):
    losses = np.random.default_rng(0).uniform(1, 2, 10**6).round(4)
    result = compare(losses, losses + (np.arange(10**6) == 765_432))
    assert result["first_difference"]["step"] == 765_433
    assert Path("out.html").stat().st_size < 60_000


@pytest.mark.parametrize(
    "options", ["a missing", "a .", "a b --html a", "a b --tolerance -1", "a b --pair x"]
)
def test_a_wrong_call_exits_with_2(compare, capsys, options):
    compare([1], [1])
    assert main(["compare", *options.split()]) == 2
    assert capsys.readouterr().err.startswith("ampbridge: ")
    assert Path("a").read_text() == "step,loss\n1,1\n"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_names_stay_text(tmp_path, capsys):
    name = "<img src=x>[red]\x1b[2J"
    text = (DATA / "formats" / "recording-1.jsonl").read_text().replace("first", json.dumps(name)[1:-1])
    a, b = tmp_path / "<i>a", tmp_path / "b"
    a.write_text(text)
    b.write_text(re.sub(r'("step":3,"loss":)[^,]*', r"\g<1>7", text))
    assert main(["compare", str(a), str(b), "--html", str(tmp_path / "page")]) == 1
    page = Page(tmp_path / "page")
    assert not {"img", "i", "script", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert page.tags.count("svg") == 4
    assert "<img src=x>[red]\\x1b[2J.weight" in page.text
    assert "step 3, stage forward" in page.text

    b.write_text(f"{name} loss\n1\n")
    main(["compare", str(b), str(b)])
    printed = capsys.readouterr().out
    assert "<img src=x>[red]" in printed
    assert "\x1b" not in printed


def test_verify_writes_the_same_page(tmp_path):
    path = [
        lay_out_plugins(tmp_path / "site", wrong="wrong_backends"),
        TUTORIAL,
        Path(__file__).parents[1] / "equivalence",
    ]
    options = "--backend wrong --mode right,late_growth --workload mlp --html page"
    assert python("-m", "ampbridge", "verify", *options.split(), path=path, cwd=tmp_path).returncode == 1
    text = Page(tmp_path / "page").text
    assert re.search(r"wrong right, mlp.*: match", text)
    assert re.search(r"First difference: step \d+, stage scale", text)
