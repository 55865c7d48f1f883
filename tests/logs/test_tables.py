"""Each row's example is its test: no earlier row may take it."""

import pytest

from raytop.logs import formats, signatures


def each(rows):
    return pytest.mark.parametrize("row", rows, ids=[row.name for row in rows])


@each(formats.FORMATS)
def test_a_format_reads_its_example(row):
    found, step = formats.matched(row.example)
    assert found is row
    assert step.step == (7 if row.counts > formats.READINGS else None)


@each(signatures.SIGNATURES)
def test_a_signature_matches_its_example(row):
    assert signatures.signature_of(row.example) is row


@each(signatures.NOTICES)
def test_a_notice_matches_its_example(row):
    assert signatures.notice_of(row.example) is row
    if row.means in signatures.ERROR_NOTICES:
        assert signatures.compiled(row.pattern).search(row.example).group(1)
