import pytest

pytest.register_assert_rewrite("support.selftest", "support.subjects")
