import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raytop import text, units
from raytop.widgets import line


@pytest.mark.parametrize(
    ("raw", "cleaned"),
    [
        ("\x1b[36m(Worker)\x1b[0m step", "(Worker) step"),
        ("a\x1b]0;title\x07b\x1b]52;c;eA==\x1b\\c", "abc"),
        ("a\x9b2Jb\x00\x08", "ab"),
        ("a\nb\tc\u2028d", "a b c d"),
        ("abc\u202edef\ud800", "abcdef"),
        ("報酬モデル", "報酬モデル"),
    ],
)
def test_clean(raw, cleaned):
    assert text.clean(raw) == cleaned


def test_progress_bars_leave_their_last_state():
    assert text.clean_lines("a\r\n 10%\r 50%\r100%\x1b[K\r\n\nb") == ["a", "100%", "", "b"]


@settings(derandomize=True, deadline=None)
@given(st.text(), st.integers(0, 30))
def test_any_text_fits_its_cells_exactly(raw, cells):
    cleaned = text.clean(raw)
    assert cleaned.isprintable()
    assert line.width(line.fit([(cleaned, "plain")], cells, "~")) == cells
    assert len(text.to_ascii(cleaned)) == text.width(cleaned)
    assert all(text.width(part) <= max(cells, 2) for part in line.wrap(cleaned, cells))


def test_widths():
    assert [text.width(each) for each in ("ab", "報酬", "e\u0301", "▆▁…")] == [2, 4, 1, 3]


def test_units():
    assert [units.size(n) for n in (None, 0, 1023, 1536, 80 << 30)] == [
        "?",
        "0B",
        "1.0K",
        "1.5K",
        "80G",
    ]
    assert [units.duration(n) for n in (None, 59, 61, 3660, 90000)] == [
        "?",
        "59s",
        "1m",
        "1h01m",
        "1d01h",
    ]
    assert [units.amount(n) for n in (0, 0.5, 10, 1 / 3)] == ["0", "0.5", "10", "0.333"]


def test_a_secret_may_be_added_while_a_line_is_cleaned(monkeypatch):
    class Interrupted(str):
        def replace(self, old, new):
            text.hide("added-meanwhile")  # as another thread may, at just this moment
            return str.replace(self, old, new)

    monkeypatch.setattr(text, "_secrets", type(text._secrets)())
    text.hide("known-before")
    assert text.clean(Interrupted("a known-before")) == "a ***"
