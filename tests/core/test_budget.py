import pytest

from chiasm_core.budget import Budget
from chiasm_core.errors import Overloaded


def test_charges_are_refunded_by_a_negative_charge_and_when_the_account_closes():
    budget = Budget(10, "things")
    with budget.account() as first, budget.account() as second:
        first(7)
        with pytest.raises(Overloaded):
            second(4)
        first(-5)
        second(4)
    first(3)
    assert budget.held.total() == 0


def test_a_flood_leaves_every_other_tenant_its_share():
    budget = Budget(12, "things", tenants=3)
    with budget.account("a") as flood, budget.account("a") as more, budget.account("b") as other:
        flood(8)
        with pytest.raises(Overloaded):
            more(1)
        other(2)
        with pytest.raises(Overloaded):
            other(1)


def test_a_request_larger_than_the_budget_is_served_alone():
    budget = Budget(10, "things")
    with budget.account() as large, budget.account() as small:
        large(25)
        with pytest.raises(Overloaded):
            small(1)
        large(-25)
        assert budget.held.total() == 0
