import asyncio

from hypothesis import given
from hypothesis import strategies as st

from chiasm_core.fairness import MemoryQueue
from chiasm_core.tasks import SingleFlight


@given(
    st.lists(
        st.tuples(st.integers(1, 130), st.sampled_from("ab"), st.integers(0, 9), st.booleans()), max_size=12
    )
)
def test_a_memory_queue_stays_within_its_limit_and_serves_every_request_that_is_not_cancelled(requests):
    async def scenario():
        memory = MemoryQueue(100)

        async def hold(size, tenant, turns):
            async with memory.reserve(size, tenant):
                assert memory.held <= 100
                for _ in range(turns):
                    await asyncio.sleep(0)

        tasks = {asyncio.create_task(hold(*request)): leaves for *request, leaves in requests}
        await asyncio.sleep(0)
        for task in [task for task, leaves in tasks.items() if leaves]:
            task.cancel()
        await asyncio.wait_for(asyncio.gather(*(task for task, leaves in tasks.items() if not leaves)), 30)
        await asyncio.sleep(0)
        assert (memory.held, memory.waiting) == (0, [])

    asyncio.run(scenario())


def order_served(*requests):
    """The order in which requests of (name, size, tenant) get memory, while another holds 60 of 100."""

    async def scenario():
        memory, order = MemoryQueue(100), []

        async def hold(name, size, tenant, turns=1):
            async with memory.reserve(size, tenant):
                order.append(name)
                for _ in range(turns):
                    await asyncio.sleep(0)

        await asyncio.gather(hold("first", 60, "a", turns=50), *(hold(*request) for request in requests))
        return order[1:]

    return asyncio.run(scenario())


def test_small_requests_overtake_a_large_one_only_until_they_add_up_to_its_size():
    assert order_served(("large", 90, "a"), *((n, 40, "a") for n in range(3))) == [0, 1, "large", 2]


def test_a_tenant_does_not_wait_for_memory_behind_anothers_flood():
    assert order_served(*((n, 70, "a") for n in range(3)), ("other", 70, "b")) == ["other", 0, 1, 2]


def test_single_flight_shares_one_result_and_hands_the_work_on_when_its_first_caller_leaves():
    async def scenario():
        flights, started, go = SingleFlight(), [], asyncio.Event()

        async def work(name):
            started.append(name)
            await go.wait()
            return name

        calls = [asyncio.create_task(flights.run("key", lambda name=name: work(name))) for name in "abc"]
        await asyncio.sleep(0)
        calls[0].cancel()
        for _ in range(5):
            await asyncio.sleep(0)
        go.set()
        assert (await asyncio.gather(*calls[1:]), started, "key" in flights) == (
            ["b", "b"],
            ["a", "b"],
            False,
        )

    asyncio.run(scenario())
