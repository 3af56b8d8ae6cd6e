"""MiniWoB++'s pages in real Chromium, seen as text or as a screenshot, with actions as calls.

The pages come from the `miniwob` package. BrowserGym is not used, since it pins an old Playwright.
"""

import asyncio
import importlib.util
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from callgrove.config import Count
from callgrove.data.task_columns import column
from callgrove.envs.functions import BadCall
from callgrove.envs.memory import recent
from callgrove.envs.tasks import asking, with_tasks, without_label
from callgrove.envs.tool_loop import use_tools
from callgrove.envs.toolbox import as_content
from callgrove.envs.worlds.chromium import Pages, pool
from callgrove.errors import InputError, missing_extra, suggest
from callgrove.protocols import Context
from callgrove.records import Reward, Task
from callgrove.util.deadlines import in_turn

WIDTH, HEIGHT = 160, 210
_SETTLING_SECONDS = 0.4
"""Suggestions appear 0.3 seconds after a key is pressed."""
_LABEL = "{}, seed {}"
_AS_TEXT = Path(__file__).with_name("page_as_text.js")
# The page's own clock would end the episode while the model waits for its turn.
_START = """async seed => {
  if (window.jQuery) jQuery.fx.off = true;
  core.EPISODE_MAX_TIME = 2 ** 31 - 1;
  Math.seedrandom(seed);
  core.startEpisodeReal();
  while (!WOB_TASK_READY) await new Promise(go => setTimeout(go, 20));
  const asked = core.getUtterance();
  return asked.utterance ?? asked;
}"""
# A link may lead away from the task.
_RESULT = "() => !window.core ? -1 : WOB_DONE_GLOBAL ? WOB_RAW_REWARD_GLOBAL : null"
_MIDDLE = """number => {
  const element = callgroveElements[number - 1];
  if (!element?.isConnected) return null;
  element.scrollIntoView({block: "nearest"});
  const box = element.getClientRects()[0];
  return box ? [box.x + box.width / 2, box.y + box.height / 2] : null;
}"""
_SET = """([number, value]) => {
  const box = callgroveElements[number - 1];
  box.value = value;
  for (const name of ["input", "change"]) box.dispatchEvent(new Event(name, {bubbles: true}));
}"""
_FORMATS = {"date": ("%Y-%m-%d", "%m/%d/%Y"), "time": ("%H:%M", "%I:%M %p", "%I:%M%p")}
"""These boxes have parts, and do not take typed text. The first format is their value's."""
_SELECT = """([number, text]) => {
  const list = callgroveElements[number - 1];
  const option = [...list?.options ?? []].find(one => one.text === text);
  if (!option) return false;
  option.selected = !(list.multiple && option.selected);
  for (const name of ["input", "change"]) list.dispatchEvent(new Event(name, {bubbles: true}));
  return true;
}"""
Key = Literal[
    "Enter", "Tab", "Backspace", "ArrowUp", "ArrowDown", "ArrowLeft", "ArrowRight", "Control+a"
]


def shipped() -> dict[str, Path]:
    if not (spec := importlib.util.find_spec("miniwob")) or not spec.origin:
        raise missing_extra("rollout=miniwob", "browser")
    return {
        file.stem: file for file in sorted(Path(spec.origin).parent.glob("html/miniwob/*.html"))
    }


def _file_of(page: str) -> Path:
    if page not in (known := shipped()):
        raise InputError(f"MiniWoB++ has no page {page!r}. {suggest(page, known)}")
    return known[page]


def instances(
    pages: Sequence[str] | str = (), count: Count = 3000, split: Literal["seeds", "pages"] = "seeds"
) -> Iterator[Task]:
    """With `split=pages`, whole pages are held out."""
    names = [pages] if isinstance(pages, str) else list(pages or shipped())
    names = [_file_of(name).stem for name in names]
    for number in range(count):
        seed, place = divmod(number, len(names))
        page = names[place]
        key = page if split == "pages" else None
        yield asking(f"{page}/{seed}", _LABEL.format(page, seed), key=key, category=page, seed=seed)


def _as_value(text: str, formats: Sequence[str]) -> str:
    for one in formats:
        with suppress(ValueError):
            return time.strftime(formats[0], time.strptime(text.strip(), one))
    raise BadCall("Write a date as 01/31/2010, and a time as 1:30 PM.")


class _Tab:
    def __init__(self, pages: Pages, page: Any, view: str) -> None:
        self._pages, self._page, self._view = pages, page, view
        self.result: float | None = None
        self._in_order = asyncio.Lock()

    async def seen(self) -> str | bytes:
        if self._view == "text":
            return str(await self._page.evaluate(_AS_TEXT.read_text()))
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": HEIGHT}
        return bytes(await self._page.screenshot(clip=clip, animations="disabled"))

    def by_element(self) -> list[Callable[..., Any]]:
        page = self._page

        async def click_on(element: int) -> None:
            if not (0 < element < 2**31 and (middle := await page.evaluate(_MIDDLE, element))):
                raise BadCall(f"There is no element {element}.")
            await page.mouse.click(*middle)

        async def type_in(element: int, text: str) -> None:
            await click_on(element)
            if (
                kind := await page.evaluate("n => callgroveElements[n - 1].type", element)
            ) in _FORMATS:
                await page.evaluate(_SET, [element, _as_value(text, _FORMATS[kind])])
                return
            await page.keyboard.press("Control+a")
            await (page.keyboard.type(text) if text else page.keyboard.press("Backspace"))

        async def choose(element: int, option: str) -> None:
            if not (0 < element < 2**31 and await page.evaluate(_SELECT, [element, option])):
                raise BadCall(f"Element {element} has no option {option!r}.")

        async def click(element: int) -> Any:
            """Click the element with this number."""
            return await self._act(lambda: click_on(element))

        async def fill(element: int, text: str) -> Any:
            """Type text into a box."""
            return await self._act(lambda: type_in(element, text))

        async def select(element: int, option: str) -> Any:
            """Choose an option of a select."""
            return await self._act(lambda: choose(element, option))

        return [click, fill, select, self.press]

    def by_position(self) -> list[Callable[..., Any]]:
        mouse = self._page.mouse

        async def move(*points: tuple[int, int]) -> None:
            if not all(0 <= x < WIDTH and 0 <= y < HEIGHT for x, y in points):
                raise BadCall(f"The page has {WIDTH} by {HEIGHT} pixels.")
            await mouse.move(*points[0])
            await mouse.down()
            await mouse.move(*points[-1], steps=5 if len(points) > 1 else 1)
            await mouse.up()

        async def click(x: int, y: int) -> Any:
            """Click a pixel, counted from the top left of 160 by 210."""
            return await self._act(lambda: move((x, y)))

        async def drag(x: int, y: int, to_x: int, to_y: int) -> Any:
            """Drag from one pixel to another."""
            return await self._act(lambda: move((x, y), (to_x, to_y)))

        async def scroll(direction: Literal["up", "down"]) -> Any:
            """Scroll where the mouse is."""
            return await self._act(lambda: mouse.wheel(0, 50 if direction == "down" else -50))

        async def write(text: str) -> Any:
            """Type text where the cursor is."""
            return await self._act(lambda: self._page.keyboard.type(text))

        return [click, drag, scroll, write, self.press]

    async def press(self, key: Key) -> Any:
        """Press a key."""
        return await self._act(lambda: self._page.keyboard.press(key))

    async def _act(self, action: Callable[[], Awaitable[None]]) -> Any:
        async with self._in_order:
            try:
                if self.result is None:
                    await action()
                    await asyncio.sleep(_SETTLING_SECONDS)
                    self.result = await self._page.evaluate(_RESULT)
                return await self.seen() if self.result is None else "The task is over."
            except self._pages.error as error:  # It is no mistake of the model's.
                raise self._pages.failure(error) from None


@with_tasks(instances)
async def miniwob(
    task: Task,
    ctx: Context,
    *,
    view: Literal["text", "screenshot"] = "text",
    turns: Count = 10,
    history: Count | None = None,
    must_call: bool = False,
    at_once: Count = 32,
) -> Reward:
    """A task has a page as its `category`, and a `seed`. Only a full reward is correct."""
    name, seed = column(task, "category", str), column(task, "seed", int, ctx.seed)
    address, pages = _file_of(name).as_uri(), await ctx.resource(pool)
    async with in_turn("browser", at_once), pages.page() as page:
        await page.goto(address)
        asked, tab = await page.evaluate(_START, seed), _Tab(pages, page, view)
        seen = await tab.seen()
        first = as_content(f"{seen}\n\n{asked}" if isinstance(seen, str) else [seen, asked])
        await use_tools(
            [*without_label(task, _LABEL.format(name, seed)), {"role": "user", **first}],
            ctx,
            tab.by_element() if view == "text" else tab.by_position(),
            turns=turns,
            call_seconds=math.inf,  # A browser that hangs leaves the episode unscored.
            result_characters=20_000,
            memory=recent(history),
            until=lambda: tab.result is not None,
            tool_choice="required" if must_call else None,
        )
    earned = max(0.0, tab.result or 0.0)
    return Reward(earned, earned >= 1)
