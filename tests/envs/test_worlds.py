"""MiniWoB++ in real Chromium, BabyAI, TextWorld and ALFWorld."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import psutil
import pytest
import scripted
import support
from scripted import Actor, newest, saying

import callgrove as cg
from callgrove.envs.tasks import tasks_of
from callgrove.envs.worlds import chromium, miniwob

in_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not on the PATH")
ONE = cg.Config(group_size=1, limits={"unscored": 1.0})


def browse(page, say, count=1, config=ONE, **settings):
    rollout = partial(cg.envs.miniwob, pages=page, count=count, **settings)
    groups = scripted.collected(rollout, Actor(say), tasks_of(rollout, "miniwob"), config)
    return [episode for group in groups for episode in (*group.episodes, *group.unscored)]


def number_of(text, page):
    return re.search(rf"\[(\d+)\] [^\n]*{re.escape(text)}", page)[1]


def by_the_page(prompt):
    """Does what these pages ask, from their text alone."""
    page = newest(prompt)
    asked = page.splitlines()[-1]
    if found := re.search(r'Click on the (".*") button', asked):
        return f"click(element={number_of(f'button {found[1]}', page)})"
    submit = f"click(element={number_of('Submit', page)})"
    if found := re.search(r"Enter (.*) as the (date|time)", asked):
        return f"fill(element={number_of(found[2], page)}, text={found[1]!r})\n{submit}"
    if found := re.search(r'Enter (".*") into', asked):
        return f"fill(element={number_of('textbox', page)}, text={found[1]})\n{submit}"
    found = re.search(r"Select (.*) from the list", asked)
    return f"select(element={number_of('select', page)}, option={found[1]!r})\n{submit}"


@in_chromium
def test_the_pages_text_is_enough_to_do_its_task_and_a_group_sees_one_problem():
    pages, config = ["click-button", "enter-text", "choose-list"], ONE.updated({"group_size": 2})
    episodes = browse(pages, by_the_page, 6, config, at_once=2)
    assert [episode.reward for episode in episodes] == [cg.Reward(1, True)] * 12
    prompts = [episode.turns[0].prompt_ids for episode in episodes]
    assert prompts[::2] == prompts[1::2]
    assert len(set(prompts)) == 6


@in_chromium
def test_a_date_and_a_time_are_filled_as_the_page_writes_them():
    episodes = browse(["enter-date", "enter-time"], by_the_page, 8)
    assert [episode.reward for episode in episodes] == [cg.Reward(1, True)] * 8


@in_chromium
def test_a_header_whose_icon_is_hidden_has_a_number():
    (episode,) = browse("click-collapsible-2", scripted.in_turn("click(element=1)", "Done."))
    closed, opened = (turn.messages[-1]["content"] for turn in episode.turns)
    assert closed.startswith('[1] tab "Section #1"')
    assert ("] link " in closed, "] link " in opened) == (False, True)


@in_chromium
def test_mistakes_are_told_to_the_model_and_a_wrong_answer_ends_the_task():
    say = scripted.in_turn("click(element=99)", "select(element=1, option='x')", "click(element=2)")
    (episode,) = browse("enter-text", say)
    told = [m["content"] for m in episode.turns[-1].messages if m["role"] == "tool"]
    assert told == ["Error: There is no element 99.", "Error: Element 1 has no option 'x'."]
    assert (episode.reward, episode.ended) == (cg.Reward(0, False), None)


@in_chromium
def test_a_browser_that_dies_leaves_its_episode_unscored_and_the_next_has_a_new_one():
    killed = []

    def say(prompt):
        if not killed:
            killed.extend(one for one in psutil.Process().children(True) if "chrom" in one.name())
            for one in killed:
                one.kill()
        return by_the_page(prompt)

    first, second = browse("click-button", say, 2, at_once=1)
    assert (first.reward, "The browser failed" in first.error) == (None, True)
    assert second.reward.correct


@in_chromium
def test_a_screenshot_is_the_page_and_a_pixel_can_be_clicked():
    async def rollout(task, ctx):
        pages = await ctx.resource(chromium.pool)

        class Seeing:
            """Stands for a model that sees: it clicks the middle of the one button."""

            def __getattr__(self, name):
                return getattr(ctx, name)

            async def chat(self, messages, tools, **_):
                (image,) = messages[0]["images"]
                assert cg.chat.media.opened(image).size == (miniwob.WIDTH, miniwob.HEIGHT)
                box = await pages.browser.contexts[0].pages[0].locator("#subbtn").bounding_box()
                x, y = (
                    round(box[at] + box[size] / 2) for at, size in (("x", "width"), ("y", "height"))
                )
                call = f"click(x={x}, y={y})"
                return await ctx.chat(support.ask("Look."), tools, reply=call)

        own = cg.Task("1", [], extra={"category": "click-test", "seed": 0})
        return await cg.envs.miniwob(own, Seeing(), view="screenshot")

    episode = scripted.episode(rollout, scripted.in_turn())
    assert (episode.error, episode.reward) == (None, cg.Reward(1, True))


def test_all_130_pages_are_tasks_and_an_unknown_one_is_refused():
    tasks = tasks_of(partial(cg.envs.miniwob, count=260), "miniwob")
    assert len({task.extra["category"] for task in tasks}) == 130
    with pytest.raises(cg.InputError, match="Did you mean 'click-button'"):
        tasks_of(partial(cg.envs.miniwob, pages="click-buton"), "miniwob")


def guide_and_sample(rollout, task):
    """The sample says nonsense, so the group gets a guide."""
    config = ONE.updated({"algorithm": "guided_grpo", "guidance": True})
    (group,) = scripted.collected(rollout, Actor(lambda _: "save"), [task], config)
    return group.guide, group.episodes[0]


@pytest.mark.parametrize("level", ["GoToLocal", "PickupLoc", "OpenDoor"])
def test_babyais_bot_wins_and_nonsense_does_not(level, capsys):
    rollout = partial(cg.envs.babyai, level=level, turns=30, count=1)
    guide, sample = guide_and_sample(rollout, *tasks_of(rollout, "babyai"))
    assert (guide.reward.correct, sample.reward) == (True, cg.Reward(0, False))
    assert capsys.readouterr().out == ""


def test_babyais_words_say_where_things_are():
    def script(task):
        seen = yield
        while True:
            goal = re.search(r"Mission: go to (?:a|the) (.*)", seen)[1]
            place = re.search(rf"{goal}: (?:(\d) ahead)?(?:, )?(?:\d (left|right))?", seen)
            seen = yield "left" if not place else "forward" if place[1] else place[2]

    rollout = partial(cg.envs.babyai, level="GoToObj", count=5)
    assert all(
        scripted.played(rollout, task, script).reward.correct
        for task in tasks_of(rollout, "babyai")
    )


def test_a_textworld_game_is_won_by_its_walkthrough_and_takes_only_listed_commands():
    rollout = partial(cg.envs.textworld, count=1, turns=4)
    guide, sample = guide_and_sample(rollout, *tasks_of(rollout, "textworld"))
    assert (guide.reward.value, guide.reward.correct, len(guide.turns)) == (1, True, 3)
    assert sample.reward == cg.Reward(0, False)
    assert "not one of the commands" in sample.turns[-1].messages[-1]["content"]


PROBLEM = """(define (problem tidy) (:domain alfred)
(:objects agent1 - agent MugType - otype DeskType ShelfType - rtype Mug - object
  Desk Shelf - receptacle start atDesk atShelf - location)
(:init (atLocation agent1 start) (objectType Mug MugType) (pickupable Mug)
  (receptacleType Desk DeskType) (receptacleType Shelf ShelfType)
  (canContain DeskType MugType) (canContain ShelfType MugType)
  (receptacleAtLocation Desk atDesk) (receptacleAtLocation Shelf atShelf)
  (inReceptacle Mug Desk) (objectAtLocation Mug atDesk))
(:goal (inReceptacle Mug Shelf)))"""


def test_alfworld_plays_a_folder_of_games(tmp_path):
    logic = Path(pytest.importorskip("alfworld").__file__).parent / "data"
    steps = ["go to desk 1", "take mug 1 from desk 1", "go to shelf 1", "move mug 1 to shelf 1"]
    game = {"pddl_domain": (logic / "alfred.pddl").read_text(), "pddl_problem": PROBLEM}
    game["grammar"] = (
        (logic / "alfred.twl2").read_text().replace("UNKNOWN GOAL", "put a mug on a shelf")
    )
    for trial, solvable in (("a", True), ("b", False)):
        (folder := tmp_path / "train" / "pick_and_place_simple-Mug-None-Shelf-1" / trial).mkdir(
            parents=True
        )
        (folder / "game.tw-pddl").write_text(
            json.dumps(game | {"solvable": solvable, "walkthrough": steps})
        )
    rollout = partial(cg.envs.alfworld, folder=tmp_path, turns=5)
    (task,) = tasks_of(rollout, "alfworld")
    episode = scripted.played(rollout, task, saying(*steps))
    assert (episode.error, episode.reward.correct) == (None, True)
    assert "Task: put a mug on a shelf" in episode.turns[0].messages[-1]["content"]
    assert guide_and_sample(rollout, task)[0].reward.correct
