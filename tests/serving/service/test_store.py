import sqlite3

import scripted

from callgrove.records import Episode
from callgrove.serving.service.store import FILE, Store


def episodes(*names):
    played = scripted.episode(_ask, lambda _: "Hi " * 200)
    return [Episode(name, played.turns, played.reward) for name in names]


async def _ask(task, ctx):
    await ctx.chat(task.messages)


def test_what_is_pruned_keeps_its_reward_frees_its_room_and_never_waits_again(tmp_path):
    store = Store(tmp_path)
    pages = []
    for step in range(1, 7):
        store.add(str(step), *episodes(*(f"{step}/{n}" for n in range(20))))
        store.take(step, (), 2)
        store.prune(step - 1)
        pages.append(store._one("PRAGMA page_count"))
    assert pages[5] - pages[2] < pages[0]
    assert (store.find("1/0").episode.turns, store.find("1/0").episode.reward.value) == ((), 1)
    store.go_back_to(0, {})
    assert [group.task.id for group in store.take(1, (), 2)] == ["6"]


def test_what_a_release_stored_is_not_pruned(tmp_path):
    store = Store(tmp_path)
    store.add("old", *episodes("a", "b"))
    store.close()
    with sqlite3.connect(tmp_path / FILE) as released:
        released.execute("DROP TABLE pruned")
    store = Store(tmp_path)
    store.add("new", *episodes("c", "d"))
    store.take(1, (), 2)
    store.prune(1)
    assert [bool(entry.episode.turns) for entry in store.after(0, None, 9)] == [
        True,
        True,
        False,
        False,
    ]


def test_a_group_is_fetched_by_its_index(tmp_path):
    store, asked = Store(tmp_path), []
    store._table.set_trace_callback(asked.append)
    store.after(0, "a", 9)
    assert "by_name" in str(store._table.execute(f"EXPLAIN QUERY PLAN {asked[0]}").fetchall())
