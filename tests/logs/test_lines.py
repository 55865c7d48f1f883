import pytest

from raytop.logs.lines import LONGEST_LINE, Line, Writer, decode, parse

WORKER = Writer("Learner", 52, "192.0.2.21")


@pytest.mark.parametrize(
    "raw, line",
    [
        ("step 1", Line("step 1")),
        ("\x1b[36m(Learner pid=52, ip=192.0.2.21)\x1b[0m   File", Line("  File", WORKER)),
        ("(pid=52) a", Line("a", Writer(pid=52))),
        ("(Map(fill)->Write pid=52) f(pid=3) ", Line("f(pid=3)", Writer("Map(fill)->Write", 52))),
        ("(raylet, ip=192.0.2.21) a", Line("a", Writer("raylet", ip="192.0.2.21"))),
        ("(autoscaler +1m2s) a", Line("a", Writer("autoscaler"))),
        (
            "(Learner pid=52, ip=192.0.2.21) a\x1b[32m [repeated 6x across cluster] (Ray dedu",
            Line("a", WORKER, 6),
        ),
        (
            "(Learner pid=52, ip=192.0.2.21) (EngineCore_0 pid=90) a",
            Line("a", WORKER._replace(child="EngineCore_0")),
        ),
        (" 3: [default1]:[rank13]:   a", Line("  a", Writer(rank=13, task=3, child="default1"))),
        ("[rank5]:[E302 08:44:02] a", Line("[E302 08:44:02] a", Writer(rank=5))),
        ("[1,7]<stderr>:a", Line("a", Writer(task=7))),
        ("(pid=52) 12: a", Line("12: a", Writer(pid=52))),
        ("10:00:01 a", Line("10:00:01 a")),
        ("(a remark) b", Line("(a remark) b")),
        ("a\x1b]0;title\x07\x00b", Line("ab")),
    ],
)  # fmt: skip
def test_a_line_is_split_into_its_writer_and_its_text(raw, line):
    assert list(parse(raw)) == [line]


def test_each_state_of_a_bar_is_a_line_of_the_same_writer():
    lines = list(parse("(Learner pid=52, ip=192.0.2.21) \r 1/3\r 2/3\x1b[A\nend"))
    assert lines == [Line(" 1/3", WORKER), Line(" 2/3", WORKER), Line("end")]


def test_a_bom_crlf_and_blank_lines_change_nothing():
    saved = decode(b"\xef\xbb\xbf0: a\r\n\r\n1: \r\n1: b\r\n")
    assert list(parse(saved)) == list(parse("0: a\n1: b"))


def test_an_endless_line_is_cut():
    assert [len(line.text) for line in parse("x" * 1_000_000)] == [LONGEST_LINE]
