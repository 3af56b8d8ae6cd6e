from collections import Counter

import pytest
import support
from hypothesis import given
from hypothesis import strategies as st

import callgrove as cg
from callgrove.chat.messages import assistant_message
from callgrove.data.order import Share, take
from callgrove.data.splits import read_splits


def splits_of(train, **data):
    return read_splits(cg.Config(data={"train": train, **data}).data, evaluates=True)


def first_words(splits):
    return [
        {t.messages[0]["content"].lower() for t in side} for side in (splits.train, splits.held_out)
    ]


def test_the_held_out_split_survives_reordering_and_keeps_copies_together():
    rows = [{"prompt": f"{word} {n}"} for n in range(50) for word in ("Task", "task")]
    train, held_out = first_words(splits_of(rows))
    assert (len(held_out), train & held_out) == (5, set())
    assert first_words(splits_of(rows[::-1])) == [train, held_out]


def test_the_tasks_of_one_conversation_stay_on_one_side():
    call = assistant_message("", [cg.ToolCall("f", {})])
    rows = [
        {"messages": [*support.ask(str(n)), call, *support.ask("More"), call]} for n in range(40)
    ]
    train, held_out = first_words(splits_of(rows, held_out=20))
    assert (len(held_out), train & held_out) == (10, set())


def test_overlap_with_the_evaluation_file_is_reported(caplog):
    again = {"system": "Other words.", "prompt": " a  B"}
    splits_of([{"prompt": "A b"}], eval=[again, {"prompt": "C"}])
    assert "1 held-out tasks are in data.train too" in caplog.text


def test_a_folder_that_holds_its_test_set_is_not_trained_on_whole(tmp_path):
    for name in ("train-00000.jsonl", "test-00000.jsonl"):
        support.write_lines(tmp_path / name, [{"prompt": name}])
    with pytest.raises(cg.InputError, match="holds both"):
        splits_of(tmp_path)
    assert len(splits_of(tmp_path / "train*").train) == 1


def test_each_pass_takes_every_task_once_in_a_new_order():
    stream = take(range(10), 0, range(20))
    assert sorted(stream[:10]) == sorted(stream[10:]) == list(range(10))
    assert stream[:10] != stream[10:] != take(range(10), 1, range(10, 20))


@given(st.lists(st.sampled_from([0.1, 1, 2.5, 7]), min_size=1, max_size=4), st.integers(1, 80))
def test_weighted_shares_keep_their_mix_and_repeat_no_task_early(weights, count):
    shares = [Share(range(100 * n, 100 * n + 100), weight) for n, weight in enumerate(weights)]
    stream = take(range(400), 0, range(count), shares)
    assert len(set(stream)) == count
    drawn = Counter(task // 100 for task in stream)
    for n, weight in enumerate(weights):
        assert abs(drawn[n] - count * weight / sum(weights)) <= 1.5


def test_a_run_draws_from_its_files_by_weight_and_reports_each(settings, tmp_path):
    sizes = {"big": 60, "small": 20}
    files = [
        support.write_lines(
            tmp_path / f"{name}.jsonl", [{"prompt": f"{name} {n}"} for n in range(size)]
        )
        for name, size in sizes.items()
    ]
    data = {"train": files, "weights": [1, 3], "held_out": 30}
    with cg.Run(**settings | {"data": data, "tasks_per_step": 8, "steps": 1}) as run:
        (groups,) = run.rollouts()
        assert set(run.evaluate().categories) == set(sizes)
    assert Counter(group.task.extra["category"] for group in groups) == {"big": 2, "small": 6}
    with pytest.raises(cg.InputError, match="Give one each"):
        splits_of(files, weights=[1])


def test_a_run_on_rows_from_python_resumes_only_with_the_same_rows(settings):
    def rows(word="hello"):
        return ({"prompt": f"{word} {n}", "check": lambda: True} for n in range(9))

    cg.train(**settings | {"data": rows(), "steps": 1})
    for data, cause in (({}, "came from Python"), (rows("other"), "not those that the run")):
        with pytest.raises(cg.InputError, match=cause):
            cg.train(out=settings["out"], data=data, resume=True, trust=True)
    assert cg.train(out=settings["out"], data=rows(), steps=2, resume=True, trust=True).steps == 2


def test_a_prompt_with_many_copies_does_not_swell_the_held_out_side(caplog):
    rows = [{"prompt": str(max(0, n - 59))} for n in range(100)]
    assert len(splits_of(rows, held_out=30).held_out) == 30
    assert len(splits_of(rows, held_out=50).held_out) == 40
    assert "Only 40 tasks are held out" in caplog.text
