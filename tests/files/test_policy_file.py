import dataclasses
import json

import pytest

from ampbridge import DynamicScale, Policy, SettingError, StaticScale, load_policy, presets, save_policy
from support import DATA, TRACES

CLEAN = Policy(
    "float16", level="O2", clip_norm=1, loss_scale=DynamicScale(65536, min_scale=2**-4, rearm=True)
)
TOML = """\
dtype = "float16"
level = "O2"
clip_norm = 1.0

[loss_scale]
init_scale = 65536
min_scale = 0.0625
rearm = true
"""
JSON = json.dumps(
    {
        "dtype": "float16",
        "level": "O2",
        "clip_norm": 1.0,
        "loss_scale": {"init_scale": 65536, "min_scale": 0.0625, "rearm": True},
    },
    indent=1,
)
FULL = Policy(
    "bfloat16",
    level="O2",
    master_weights=False,
    loss_scale=presets.fairseq(128, tolerance=0.25),
    accumulate=4,
    clip_norm=0.1,
    clip_rule="torch",
    allow_ops=["softmax"],
    deny_ops=["conv"],
    allow_layers=["none"],
    deny_layers=['=a "b" # 2**3', "7", "tête"],
    promote=False,
    ema_decay=0.99,
    stuck_after=9,
    on_stuck="raise",
)


@pytest.mark.parametrize("suffix", [".toml", ".json"])
def test_a_round_trip_keeps_every_field(tmp_path, suffix):
    rules = [getattr(presets, name)(**trace["cases"][-1]["args"]) for name, trace in TRACES.items()]
    others = [Policy("float16", loss_scale=rule) for rule in [*rules, StaticScale(3), None, "dynamic"]]
    for policy in (FULL, Policy("float32"), *others):
        save_policy(policy, tmp_path / f"policy{suffix}")
        assert load_policy(tmp_path / f"policy{suffix}") == policy


@pytest.mark.parametrize("suffix", [".toml", ".json"])
def test_version_1_still_opens(suffix):
    assert load_policy(DATA / "formats" / f"policy-1{suffix}") == FULL
    settings = {"rounding": "stochastic", "seed": 7, "fp8": "rowwise", "half_layers": "head"}
    expected = Policy("bfloat16", level="O2", master_weights=False, **settings)
    assert load_policy(DATA / "formats" / f"policy-1-low-precision{suffix}") == expected


@pytest.mark.parametrize(
    ("name", "text"), [("p.toml", TOML), ("p.json", JSON), ("p.txt", JSON), ("P.TOML", TOML)]
)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("float16", "fp16"),
        ("float16", " FP16 "),
        ('"float16"', "fp16"),
        ("O2", "o2"),
        ("65536", "2**16"),
        ("65536", '"2 ** 16"'),
        ("65536", "2^16"),
        ("65536", '"65_536"'),
        ("65536", "6.5536e4"),
        ("0.0625", "2**-4"),
        ("0.0625", "2.0**(-4)"),
        ("true", "True"),
        ("clip_norm", "Clip-Norm"),
        ("\n", "\r\n"),
        ("\n", "\r"),
        (" ", "\N{NO-BREAK SPACE}"),
    ],
)
def test_spellings(tmp_path, name, text, old, new):
    assert old in text
    (tmp_path / name).write_bytes(text.replace(old, new).encode())
    assert load_policy(tmp_path / name) == CLEAN


@pytest.mark.parametrize(
    ("encoding", "comment"),
    [("utf-8", "混合精度 🚀"), ("utf-8-sig", "réglé"), ("utf-16", "🚀"), ("cp1252", "réglé")],
)
def test_encodings(tmp_path, encoding, comment):
    (tmp_path / "p.toml").write_text(f"deny_layers = ['tête']  # {comment}\n{TOML}", encoding)
    assert load_policy(tmp_path / "p.toml") == dataclasses.replace(CLEAN, deny_layers=["tête"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.toml", "```toml\ndtype = 'fp16'\ndeny_layers = ['a//b,]#']\n```\n"),
        ("p.txt", '```json\n{"dtype": "fp16", "deny_layers": ["a//b,]#"]}\n```'),
        (
            "p.json",
            '// it\'s "ours\n{"dtype": fp16, # half\n"deny_layers": ["a//b,]#", # one\n], // the end\n}',
        ),
    ],
    ids=["fenced toml", "fenced json", "json with comments and trailing commas"],
)
def test_a_policy_that_was_pasted_or_annotated(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert load_policy(tmp_path / name) == Policy("float16", deny_layers=["a//b,]#"])


@pytest.mark.parametrize("quote", ['"', "'", '"""\n', "'''\n"])
def test_nothing_inside_a_string_or_a_comment_is_taken_for_a_key_or_a_value(tmp_path, quote):
    name = "a." * 100 + "b = c, d"
    (tmp_path / "p.toml").write_text(f"dtype = fp16  # {name}\ndeny_layers = {quote}{name}{quote.strip()}")
    assert load_policy(tmp_path / "p.toml") == Policy("float16", deny_layers=[name])


@pytest.mark.parametrize("seed", [0, 2**63 - 1])
@pytest.mark.parametrize("suffix", ["toml", "json"])
def test_a_seed_is_kept_whole(tmp_path, seed, suffix):
    save_policy(Policy("float16", seed=seed), tmp_path / f"policy.{suffix}")
    assert load_policy(tmp_path / f"policy.{suffix}").seed == seed


@pytest.mark.parametrize("seed", [-1, 2**63, 0.5, True, "x"])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(SettingError, match="seed"):
        Policy("float16", seed=seed)


def test_an_empty_json_file_lacks_its_dtype(tmp_path):
    (tmp_path / "p.json").touch()
    with pytest.raises(SettingError, match="lacks dtype"):
        load_policy(tmp_path / "p.json")


def test_a_preset_by_name(tmp_path):
    (tmp_path / "p.toml").write_text(
        "dtype = 'fp16'\nloss_scale = { preset = 'Megatron', initial_scale = 2**20 }"
    )
    assert load_policy(tmp_path / "p.toml").loss_scale == presets.megatron(2**20)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "lacks dtype"),
        (b"dtype = 'fp16'\nclipnorm = 1", "Did you mean 'clip_norm'"),
        (b"dtype = 'fp16'\n[loss_scale]\ngrowth_intervall = 1", "Did you mean 'growth_interval'"),
        (b"dtype = 'fp16'\n[loss_scale]\npreset = 'deepsped'", "Did you mean 'deepspeed'"),
        (b"dtype = 'fp16'\n[loss_scale]\nkind = 'mine'", "kind"),
        (b"dtype = 'fp16'\nloss_scale = 9**9999", "out of range"),
        (b"dtype = 'fp16'\nclip_norm = '1,5'", "clip_norm"),
        (b"dtype = 'fp16'\nversion = 2", "version 2"),
        (b"dtype = 'fp16'\nlevel\n", "line 2"),
        (b'{"dtype": "fp16", "DTYPE": "bf16"}', "twice"),
        (b"dtype = '\x81'", "not text"),
        (b"a = " + b"[" * 100_000, "nested too deeply"),
        (b'{"a": ' + b"[" * 100_000, "nested too deeply"),
        (b"a." * 40_000 + b"a = 1", "nested too deeply"),
        (b"[" + b'"a" . ' * 40_000 + b"a]", "nested too deeply"),
        (b'a = {b = """\n""", ' + b"c." * 40_000 + b"c = 1}", "nested too deeply"),
        (b'dtype = "' + b'\\"' * 400_000, "Unterminated string"),
        (b'{"dtype": "' + b'\\"' * 400_000, "Unterminated string"),
        (b"dtype = 'fp16'\naccumulate = " + b"9" * 5000, "number that is too long"),
        (b'{"dtype": "fp16", "accumulate": ' + b"9" * 5000 + b"}", "number that is too long"),
        (b"dtype = 'fp16'\naccumulate = 0x" + b"f" * 5000, "accumulate must be a whole number"),
        (b"dtype = 'fp16'\nlevel = 0x" + b"f" * 5000, "level must be one of"),
        (b"#" * (2**20 + 1), "1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, content, cause):
    (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(SettingError, match=f"bad.toml.*{cause}"):
        load_policy(tmp_path / "bad.toml")


def test_paths_that_do_not_work(tmp_path):
    with pytest.raises(SettingError, match="No such file"):
        load_policy(tmp_path / "missing.toml")
    with pytest.raises(SettingError, match="toml or .json"):
        save_policy(CLEAN, tmp_path / "policy.yaml")
