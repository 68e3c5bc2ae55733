"""A profile that is malformed, or could never match, is refused when it is loaded."""

import pytest

from wholeop import profiles
from wholeop._catalogue import selecting

ATTENTION = "scaled_dot_product_attention"


def rule(source, *lines):
    return "\n".join([f"[[rule]]\nfrom = '{source}'\nto = 'a.b'", *lines, ""])


def when(source, conditions, *lines):
    return rule(source, f"when = {{ {conditions} }}", *lines)


def setting(source, table):
    return rule(source, f"attributes.x = {{ {table} }}")


BAD = [
    ("[[rule]\n", "at line 1"),
    ("rules = []", "'rules' is no key. Did you mean 'rule'"),
    ("keep = " + "[" * 5000, "nested"),
    ("[[rule]]\nfrom = 'gelu'\nto = 'gelu'", "rule 1: .*with a namespace"),
    (rule("gelu", "results = [{ from = 0, permute = [1] }]"), "permute"),
    (rule("gelu", "version = true"), "version cannot be True"),
    (rule("gelu", "equal = ['rank.self']"), "lists of facts"),
    (rule("gelo"), "Did you mean 'gelu'"),
    (rule("composite.gelu.exact"), "is no composite"),
    (rule("add"), "always plain StableHLO"),
    (rule("stablehlo.dot_general"), 'use from = "mm"'),
    (rule("acme.*"), "not a pattern"),
    (rule("gelu", "from_version = 7"), "gelu is emitted as version 1"),
    (rule("softmax", "from_version = 1"), "softmax is emitted as version 2"),
    (when("gelu", "aproximate = 1"), "mean 'approximate'"),
    (when("gelu", "approximate = 'exact'"), '"none" or "tanh", never "exact"'),
    (when("gelu", "approximate = ['none', 'fast']"), 'never "fast"'),
    (when("gelu", "approximate = []"), "no value"),
    (when("gelu", "mask_type = 0"), "no attribute or fact of gelu"),
    (when("gelu", "dtype.self = 'float32'"), 'such as "f32", never "float32"'),
    (when("gelu", "rank.self = -1"), "at least 0"),
    (when("gelu", "has.self = false"), "has.self cannot be false"),
    (when("gelu", "'rank.self[0]' = 1"), "rank.self is no list"),
    (when("gelu", "self = 1979-05-27"), "'self' is a date"),
    (when("mse_loss", "reduction = 1"), '"sum", never 1'),
    (when("softmax", "dim = -1"), "dim_from_end can be -1"),
    (when("softmax", "dim_from_end = 0"), "is negative"),
    (when("topk", "k = 1.5"), "an integer, never 1.5"),
    (when("layer_norm", "eps = nan"), "nan equals nothing"),
    (when("layer_norm", "normalized_shape = 4"), "is a list, never 4"),
    (when("layer_norm", "has.bias = false, rank.bias = 1"), "has.bias cannot be false"),
    (when("layer_norm", "has.bias = true", "operands = ['input']"), "has.bias cannot be true"),
    (when(ATTENTION, "is_causal = 'yes'"), "true or false"),
    (when(ATTENTION, "mask_type = 4"), "never 4"),
    (when(ATTENTION, "mask_type = 0, is_causal = true"), "mask_type cannot be 1 or 3"),
    (when(ATTENTION, "softcap = 30"), "needs from_version = 3"),
    (when("acme.op", "rank.0 = 'two'"), "an integer"),
    (rule("gelu", "equal = [['approximate', 'rank.self']]"), "never equal"),
    (rule("gelu", "operands = ['x']"), "'x' is no operand of gelu"),
    (rule("gelu", "operands = [1]"), "has no operand 1"),
    (rule("gelu", "results = [-1]"), "count from 0"),
    (rule("gelu", "operands = ['self', 0]"), "lists self twice"),
    (rule("gather", "operands = ['self']"), "omits index"),
    (rule("mm", "operands = [0, 1]", "constants = ['mat2']"), "among both"),
    (when("mm", "rank.self = 3", "operands = [{ from = 0, permute = [1, 0] }, 1]"), "cannot be 3"),
    (setting("gelu", "from = 'approximate', type = 'i32'"), "cannot be made so from approximate"),
    (setting("layer_norm", "from = 'eps', type = 'i32'"), "cannot be made so from eps"),
    (setting("gelu", "value = 4294967296, type = 'i32'"), "does not fit in i32"),
    (setting("gelu", "value = [[1], [1, 2]], type = 'i32', dense = true"), "different lengths"),
    (setting("gelu", "value = [1], dense = true"), "needs `type`"),
    (rule("gelu") + when("gelu", "approximate = 'tanh'"), "rule 2: rule 1 takes every gelu"),
    (when("topk", "k = [1, 2]") + when("topk", "k = 2, sorted = true"), "rule 1 takes every"),
    (rule("layer_norm") + rule("layer_norm", "operands = ['input']"), "rule 1 takes every"),
    (when(ATTENTION, "is_causal = true") + when(ATTENTION, "mask_type = 1"), "rule 1 takes every"),
    (rule("acme.op") + when("acme.op", "size = 1"), "rule 1 takes every"),
    ("keep = ['gelo']", "keep: .*Did you mean 'gelu'"),
    ("keep = ['composite.*_nrom']", "is no composite"),
    ("keep = ['mm']", "a product is a dot_general"),
    ("keep = ['stablehlo.add']", "always stay"),
    ("keep = ['gelu']\n" + rule("composite.gelu"), "never kept, because rule 1"),
    ("keep = ['acme.op']\n" + rule("acme.op"), "never kept"),
    ("stablehlo_version = '1.13'", "must be like"),
    ("forbidden_ops = ['wile']", "Did you mean 'stablehlo.while'"),
    ("forbidden_ops = ['composite.gelu']", "is no op"),
    ("forbidden_types = ['int64']", "no element type"),
]

# In each, the last rule takes something that the others leave.
GOOD = [
    "keep = ['*_norm', '*', 'chlo.erf', 'acme.*']\n" + rule("layer_norm"),
    when("gelu", "approximate = 'tanh'") + rule("gelu"),
    when("topk", "k = 2") + when("topk", "k = [1, 2]"),
    rule("layer_norm", "operands = ['input']") + rule("layer_norm"),
    rule("layer_norm", "operands = [0, 1]") + rule("layer_norm"),
    rule("rms_norm") + rule("rms_norm", "from_version = 2"),
    rule("mm", "operands = [{ from = 0, permute = [1, 0] }, 1]") + rule("mm"),
    rule("mm", "equal = [['shape.self', 'shape.mat2']]") + rule("mm"),
    setting("argmax", "from = 'dim'") + rule("argmax"),
    setting("adamw", "from = 'lr'") + rule("adamw"),
    setting("acme.op", "from = 'size'") + rule("acme.op"),
    when("layer_norm", "normalized_shape = [4]")
    + when("layer_norm", "normalized_shape = [[4], [8]]"),
]


@pytest.mark.parametrize(("text", "message"), BAD, ids=range(len(BAD)))
def test_a_bad_profile(opt, tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(SystemExit, match=f"bad.toml: .*{message}"):
        opt("module {}", "--profile", tmp_path / "bad.toml")


@pytest.mark.parametrize("text", GOOD, ids=range(len(GOOD)))
def test_rules_that_can_all_match(tmp_path, text):
    (tmp_path / "good.toml").write_text(text)
    assert len(profiles.load(tmp_path / "good.toml").rules) == text.count("[[rule]]")


def test_each_composite_can_have_a_rule(tmp_path):
    (tmp_path / "all.toml").write_text("".join(map(rule, selecting.COMPOSITES)))
    loaded = profiles.load(tmp_path / "all.toml")
    assert {each.source for each in loaded.rules} == {
        f"composite.{x}" for x in selecting.COMPOSITES
    }
