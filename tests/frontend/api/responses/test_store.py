"""The store of responses keeps its bounds, whatever happens in whichever order."""

from hypothesis import given
from hypothesis import strategies as st

from frontend.api.responses.store import ResponseStore, StoredItems, StoredResponse

ACTIONS = st.tuples(
    st.sampled_from(["add", "event", "finish", "remove", "wait"]), st.integers(0, 9), st.integers(0, 6000)
)


@given(st.lists(ACTIONS, min_size=10, max_size=60))
def test_what_can_be_found_is_counted_and_within_bounds(actions):
    now, made = [0], []
    store = ResponseStore(20_000, 10_000, lambda: now[0])
    for action, which, amount in actions:
        chosen = made[-1 - which % len(made)] if made else None
        if action == "add" or not chosen:
            history = chosen.history if chosen and chosen.output and store.find(chosen.id) else ()
            made.append(StoredResponse(str(len(made)), (*history, StoredItems([{"text": "a" * amount}]))))
            store.add(made[-1])
        elif action == "remove":
            store.remove(chosen)
        elif action == "wait":
            now[0] += amount
        elif not chosen.output and action == "event":
            store.add_event(chosen, bytes(amount))
        elif not chosen.output:
            store.finish(chosen, bytes(amount), [{"text": "b" * amount}])
        found = [each for each in made if store.find(each.id)]
        shared = sum(len(items.packed) for items in {items for each in found for items in each.history})
        assert shared + sum(each.size for each in found) == store.size <= 20_000
        assert all(each.size > sum(map(len, each.events)) and now[0] - each.stored_at <= 10_000 for each in found)


def test_a_chain_shares_its_items_and_outlives_its_start():
    store, history, ids = ResponseStore(300_000, 9), (), [str(index) for index in range(20)]
    for name in ids:
        store.add(response := StoredResponse(name, (*history, StoredItems([{"text": "a" * 10_000}]))))
        store.finish(response, b"", [])
        history = response.history
    assert all(map(store.find, ids))
    store.remove(store.find("0"))
    assert sum(len(items.read()) for items in store.find("19").history) == 20
