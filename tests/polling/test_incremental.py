"""Answers count by when they were asked for, not by when they came."""

from raytop.polling.incremental import IncrementalList


def test_a_full_list_replaces_only_older_answers():
    jobs = IncrementalList()
    early, late_to_come, full, newer = (jobs.ticket() for _ in range(4))
    jobs.update({"deleted": "RUNNING"}, early)
    jobs.update({"a": "FAILED"}, newer)
    jobs.replace({"a": "RUNNING", "b": "STOPPED"}, full)
    jobs.update({"b": "RUNNING"}, late_to_come)
    assert jobs.rows == {"a": "FAILED", "b": "STOPPED"}
    jobs.replace({}, jobs.ticket())
    assert jobs.rows == {}


def test_rows_that_were_handed_out_never_change():
    jobs = IncrementalList()
    jobs.replace({"a": 1}, jobs.ticket())
    rows = jobs.rows
    jobs.update({"a": 1}, jobs.ticket())
    assert jobs.rows is rows
    jobs.update({"a": 2}, jobs.ticket())
    assert (rows, jobs.rows) == ({"a": 1}, {"a": 2})
