import pytest

pytest.register_assert_rewrite("tests.system.workloads.judge", "tests.system.workloads.truths")
