"""The parser follows the text format, and agrees with prometheus_client."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Gauge, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from raytop.errors import Problem
from raytop.sources import prometheus
from raytop.sources.prometheus import Parser
from raytop.sources.ray.metrics import WANTED
from tests.support import SHARED, needs_shared
from tests.support.replay import RECORDINGS, read_body, read_index

SAMPLES = SHARED / "samples" / "prometheus"
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def parse(text, prefixes=None):
    return Parser(prefixes).parse(text.encode("utf-8"))


def comparable(samples):
    """repr, so that NaN equals NaN."""
    return [(each.name, dict(each.labels), repr(float(each.value))) for each in samples]


def oracle(text):
    """Without its TYPE lines, since prometheus_client adds _total to a counter's samples."""
    lines = (line for line in text.split("\n") if not line.lstrip().startswith("#"))
    families = text_string_to_metric_families("\n".join(lines))
    return comparable(sample for family in families for sample in family.samples)


def assert_agrees(text):
    expected = oracle(text)
    assert expected
    samples, bad_lines = parse(text)
    assert (comparable(samples), bad_lines) == (expected, 0)
    wanted = [sample for sample in expected if sample[0].startswith(WANTED)]
    assert comparable(parse(text, WANTED).samples) == wanted


@pytest.mark.parametrize(
    "release", sorted(path.parent.name for path in RECORDINGS.glob("*/index.json"))
)
def test_agrees_on_the_recorded_scrapes(release):
    index = read_index(RECORDINGS / release)
    scrapes = [entry for url, entry in index.items() if url.endswith("/metrics")]
    assert scrapes
    for entry in scrapes:
        assert_agrees(read_body(RECORDINGS / release, entry))


@needs_shared
@pytest.mark.parametrize(
    "name",
    [
        "alltypes.237mfs.prom.txt",
        "dcgm-exporter-t4.txt",
        "efa-node-exporter-4nics.txt",
        "expfmt-text.txt",
        "node_exporter-v1.8.2-e2e-output.txt",
    ],
)
def test_agrees_on_public_samples(name):
    assert_agrees((SAMPLES / name).read_text("utf-8"))


@needs_shared
def test_the_specifications_example_has_one_line_without_a_value():
    text = (SAMPLES / "spec-example.txt").read_text("utf-8")
    samples, bad_lines = parse(text)
    whole = "\n".join(line for line in text.split("\n") if not line.startswith("{"))
    assert (comparable(samples), bad_lines) == (oracle(whole), 1)


@needs_shared
def test_the_openmetrics_suite():
    from prometheus_client.openmetrics.parser import text_string_to_metric_families as families

    legal_in_the_older_format = {"bad_missing_or_extra_commas_2", "bad_value_1"}
    folders = sorted((SAMPLES / "openmetrics").iterdir())
    assert len(folders) > 20
    for folder in folders:
        text = (folder / "metrics").read_text("utf-8")
        samples, bad_lines = parse(text)
        if json.loads((folder / "test.json").read_text("utf-8"))["shouldParse"]:
            expected = comparable(each for family in families(text) for each in family.samples)
            assert (comparable(samples), bad_lines) == (expected, 0), folder.name
        else:
            legal = folder.name in legal_in_the_older_format
            assert (len(samples), bad_lines) == (legal, not legal), folder.name


@pytest.mark.parametrize(
    "line, expected",
    [
        ("a 1", ("a", {}, 1, None)),
        ("a{} 1", ("a", {}, 1, None)),
        ('a{x="1",} 1', ("a", {"x": "1"}, 1, None)),
        (' \ta \t{ x \t= "1" ,\ty="" } \t 1 \t', ("a", {"x": "1", "y": ""}, 1, None)),
        ('a:b{x=",}=# {"} 1', ("a:b", {"x": ",}=# {"}, 1, None)),
        (r'a{x="\"} 2"} 1', ("a", {"x": '"} 2'}, 1, None)),
        (r'a{x="\\n\n\\",y="\z"} 1', ("a", {"x": "\\n\n\\", "y": "\\z"}, 1, None)),
        ('a{x="\u2028\f\r\x85"} 1', ("a", {"x": "\u2028\f\r\x85"}, 1, None)),
        ('a{x="1"} 1.8527668e+07', ("a", {"x": "1"}, 18527668, None)),
        ('a{x="1"} +Inf', ("a", {"x": "1"}, math.inf, None)),
        ("a -Inf", ("a", {}, -math.inf, None)),
        ("a .5E1", ("a", {}, 5, None)),
        ('a{x="1"} 3 -3982045', ("a", {"x": "1"}, 3, -3982045)),
        ("a 3 1.5", ("a", {}, 3, 1.5)),
        ('a_total{x="1"} 0 123 # {a="b"} 0.5', ("a_total", {"x": "1"}, 0, 123)),
        ('{"my.metric","my.label"="v"} 1', ("my.metric", {"my.label": "v"}, 1, None)),
        ('{x="1",__name__="a"} 1', ("a", {"x": "1"}, 1, None)),
        ('a{x="1"} 1\r', ("a", {"x": "1"}, 1, None)),
    ],
)
def test_a_legal_line(line, expected):
    assert parse(line) == ([expected], 0)
    assert parse(line, [expected[0]]) == ([expected], 0)
    assert parse(line, ["other"]) == ([], 0)


@pytest.mark.parametrize(
    "line",
    [
        "a", "a{} ", 'a{x="1"} ', "a a", "a 1_0", 'a{x="1"} 1_0', "a 0x1p3", "a \u0661", "a 1 2 3",
        "a 1 now", 'a{x="1"} 1e', 'a{x="1"} -', "1a 1", "a-b 1", "a{x=1} 1", "a{x} 1", "a{,} 1",
        'a{x="1" 1', 'a{x="1} 1', r'a{x="1\"} 1', 'a{x="1"y="2"} 1', 'a{x="1",,y="2"} 1',
        'a{x="1",x="2"} 1', 'a{x:y="1"} 1', 'a{="1"} 1', 'a{"b"} 1', 'a{__name__="b"} 1',
        '{x="1"} 1', '{"a","b"} 1', '{"my.metric"}', "<html>", "\fa 1", "\ra 1", "\0",
    ],
)  # fmt: skip
def test_a_bad_line_is_counted_and_spoils_no_other(line):
    samples, bad_lines = parse(f"before 1\n{line}\nafter 2\n")
    assert ([sample.name for sample in samples], bad_lines) == (["before", "after"], 1)


def test_comments_and_blank_lines_are_not_bad():
    assert parse("# HELP a\n#TYPE a gauge\n \t\n\r\n  # a 1\n# EOF") == ([], 0)


def test_unwanted_lines_are_not_parsed():
    assert parse("other{ broken\nray_a{ broken\nray_b 1\n", ["ray_"]) == (
        [("ray_b", {}, 1, None)],
        1,
    )


def test_bytes_that_are_not_utf8_spoil_only_their_label():
    assert Parser().parse(b'a{x="\xff"} 1') == ([("a", {"x": "\ufffd"}, 1, None)], 0)


def test_a_line_past_the_limit_is_bad():
    assert parse('a{x="%s"} 1\nb 1' % ("x" * prometheus.LONGEST_LINE)).bad_lines == 1


@pytest.mark.parametrize("line", [b"a 1\n", b"{\n"])
def test_too_many_wanted_lines_are_refused(line, monkeypatch):
    monkeypatch.setattr(prometheus, "MOST_LINES", 1000)
    samples, bad_lines = Parser(["a"]).parse(line * 1000 + b"b 1\n" * 1000)
    assert len(samples) + bad_lines == 1000
    with pytest.raises(Problem, match="limit of 1,000 series"):
        Parser(["a"]).parse(line * 1001)


names = st.from_regex(r"\A[a-z][a-zA-Z0-9_]{0,6}\Z")
awkward = st.text(st.sampled_from('ab\\"n\n,{}=# \t\u2028\u00e9'), max_size=8)
label_sets = st.dictionaries(names, awkward | st.text(max_size=5), max_size=3)
gaps = st.sampled_from(["", " ", "\t", " \t "])


@seeded
@given(st.dictionaries(names, st.tuples(label_sets, st.floats()), min_size=1, max_size=3))
def test_reads_back_what_prometheus_client_writes(metrics):
    registry = CollectorRegistry()
    for name, (labels, value) in metrics.items():
        gauge = Gauge(name, "help", list(labels), registry=registry)
        (gauge.labels(*labels.values()) if labels else gauge).set(value)
    written = comparable(sample for family in registry.collect() for sample in family.samples)
    samples, bad_lines = Parser().parse(generate_latest(registry))
    assert (comparable(samples), bad_lines) == (written, 0)


def quoted(value):
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


@seeded
@given(names, st.dictionaries(names, awkward, min_size=1, max_size=3), st.floats())
def test_agrees_on_generated_lines(name, labels, value):
    inside = ",".join(f"{key}={quoted(text)}" for key, text in labels.items())
    assert_agrees(f"{name}{{{inside}}} {value}\n")


@seeded
@given(names, label_sets, gaps, st.booleans())
def test_spacing_changes_nothing(name, labels, gap, trailing_comma):
    items = [f"{gap}{key}{gap}={gap}{quoted(value)}{gap}" for key, value in labels.items()]
    comma = "," if trailing_comma and items else ""
    line = f"{gap}{name}{gap}{{{','.join(items)}{comma}{gap}}}{gap} 1{gap} 2{gap}"
    assert parse(line) == ([(name, labels, 1, 2)], 0)


@seeded
@given(st.lists(st.sampled_from(['x="', 'y="', '",', '"} ', *'a{}",\\ 1e#'])).map("".join))
def test_the_quick_path_reads_a_line_as_the_full_grammar_does(middle):
    line = f'a{{x="{middle}"}} 1'
    assert parse(line) == parse(line + " ")  # the space forces the full grammar
