"""Which sessions run when the KV pool is short."""

import pytest

from sdcp.roles.scheduling.kv_budget import KvBudget


@pytest.mark.parametrize(("shared_pages", "running"), [(0, "a"), (45, "abc"), (60, "abcd")])
def test_shared_pages_count_once(shared_pages, running):
    budget = KvBudget(idle_s=1)
    for session in "abcd":
        pages = [(page, page < shared_pages or session) for page in range(62)]
        budget.claim(session, 1000, pages, now=0)
    assert budget.admit(1800, 16, set("abcd"), now=0) == set(running)
