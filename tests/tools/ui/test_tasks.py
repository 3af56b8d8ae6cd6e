"""The table of held-out tasks, in the page and the report, and trying one again."""

import pytest
import support
from browsing import click, open_run, press
from playwright.sync_api import expect

import callgrove as cg
from callgrove.runs.folder import RunFolder

HTML = '<b id="made">'
TOOLS = [support.tool("weather", "Old words.", city="string", days="integer"), support.tool("time")]


def group(number, after):
    """Of every four tasks, one is still right, one fixed, one broken and one still wrong."""
    answer = [cg.ToolCall("weather", {"city": f"c{number}", "days": 2})]
    answer = [cg.ToolCall("time", {})] if number == 7 else answer
    task = cg.Task(f"t{number}", (), TOOLS, answer, {"category": "AB"[number >= 4000]})
    days = 2 if number % 4 in ((0, 1) if after else (0, 2)) else 3
    asked = tuple(support.ask(f"{HTML} request {number}."))
    episode = support.episode(
        f'weather(city="c{number}", days={days})', TOOLS, added_messages=asked
    )
    return cg.Group(task, (cg.Episode("e", episode.turns, cg.rewards.calls(task, episode)),))


@pytest.mark.parametrize("saved", [False, True], ids=["page", "report"])
def test_5000_tasks_are_searched_filtered_and_paged(page, dashboard, settings, tmp_path, saved):
    folder = RunFolder(cg.train(settings, steps=1).out)
    for step in (0, 1):
        folder.write_episodes("eval", step, [group(number, step) for number in range(5000)])
    count, first = page.locator(".count"), page.locator("tbody tr").first
    with dashboard(tmp_path) as (address, _):
        if saved:
            support.document("report", folder.path)
            page.goto((folder.path / "report.html").as_uri())
        else:
            open_run(page, address)
        click(page, "Held-out tasks")
        expect(count).to_have_text("5000 of 5000 tasks")
        page.get_by_label("Page").select_option("99")
        expect(page.locator("tbody tr").last).to_contain_text("t4999")
        for label, value, left in (
            ("Change", "still wrong", 1250),
            ("Error", "wrong arguments", 1249),
            ("Category", "B", 250),
        ):
            page.get_by_label(label).select_option(value)
            expect(count).to_have_text(f"{left} of 5000 tasks")
        page.get_by_label("Search").press_sequentially("REQUEST c4403")
        expect(count).to_have_text("1 of 5000 tasks")
        expect(page.get_by_label("Search")).to_be_focused()
        expect(first).to_contain_text(f'{HTML} request 4403.weather(city="c4403", days=2)')
        expect(first.locator("mark")).to_have_text(["days=3", "days=3"])
        assert page.locator("#made").count() == 0

        click(page, "Held-out tasks")
        if not saved:  # A task opens at its top, and leads back to its row.
            click(page, "t40")
            page.get_by_text("Try it with other words").wait_for()
            assert page.evaluate("scrollY") == 0
            click(page, "← All tasks")
            expect(page.get_by_role("link", name="t40", exact=True)).to_be_in_viewport()
        page.get_by_label("Tool").select_option("time")
        expect(first).to_contain_text("wrong tool")
        expect(count).to_have_text("1 of 5000 tasks")

        click(page, "Episodes")
        page.get_by_label("Step", exact=True).fill("77")
        page.keyboard.press("Enter")
        page.get_by_text("does not hold that" if saved else "Step 77 has no").wait_for()
        click(page, "← 1")
        page.locator("article").first.wait_for()


def echoes(task, episode):
    """Right only if the model was shown every edit."""
    return all(text in episode.prompt_text for text in ("-new request", "new rules", "New words"))


def test_a_task_shows_its_history_and_is_tried_with_other_words(
    page, dashboard, settings, tmp_path
):
    call = {"name": "weather", "arguments": {"city": "Oslo", "days": 2}}
    earlier = [
        *support.ask("P _ G\nO _ _"),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "Rain."},
    ]
    rows = [
        {
            "id": f"t{n}",
            "messages": earlier + support.ask(f"And {n}?"),
            "tools": TOOLS,
            "answer": [call],
        }
        for n in range(10)
    ]
    data = support.write_lines(tmp_path / "calls.jsonl", rows)
    cg.train(
        settings,
        algorithm="grpo",
        steps=1,
        data=data,
        reward=f"{__file__}:echoes",
        limits={"unwinnable": 1},
    )
    with dashboard(tmp_path) as (address, _):
        open_run(page, address, tab="tasks")
        page.locator("tbody a").first.click()
        expect(page.locator(".message .call").first).to_contain_text('weather(city="Oslo", days=2)')
        board = page.locator(".message .text", has_text="P _ G").first
        assert "monospace" in board.evaluate("(node) => getComputedStyle(node).fontFamily")
        expect(page.get_by_label("weather", exact=True)).to_have_value("Old words.")
        page.get_by_label("Request").fill("-new request")
        page.get_by_label("System prompt").fill("new rules")
        page.get_by_label("weather", exact=True).fill("New words")
        page.get_by_label("Checkpoint").select_option("0")
        press(page, "Try")
        page.locator(".tried [data-status=right]").wait_for()
        page.get_by_label("Request").fill("Other words")
        expect(page.locator(".tried")).to_have_count(0)
