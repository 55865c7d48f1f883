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


@pytest.mark.parametrize(
    ("error", "name"),
    [
        ("ConnectionError: Failed to connect to Ray at address: http://a:8265.", "head-gone"),
        ("RpcError: Timed out while waiting for GCS to become available.", "head-gone"),
        ("RuntimeError: Request failed: No available agent to submit job", "ray-not-up"),
        ("ConnectionError: Ray is to start at a:1, but is already running at a:1", "address-taken"),
        ("ValueError: ActorPool is empty. Stopping Simulation.", "no-room"),
        ("URLError: <urlopen error [Errno -2] Name or service not known>", "offline"),
        ("HFValidationError: Repo id must be in the form 'a' or 'b/a': 'c/d/e'", "unknown"),
        ("SafetensorError: Error while deserializing: MetadataIncompleteBuffer", "cut-checkpoint"),
        ("ValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!", "no-gpu"),
        ("RuntimeError: received 0 items of ancdata", "open-files"),
    ],
)
def test_other_wordings_of_a_signature(error, name):
    assert signatures.signature_of(error).name == name
