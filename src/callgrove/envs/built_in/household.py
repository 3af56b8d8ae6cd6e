"""Move things about a house. Where they are must be looked up, and only the end state counts."""

from collections.abc import Iterable, Iterator, Mapping

from callgrove.config import Count
from callgrove.data.task_columns import column
from callgrove.envs.assistant import PEOPLE, ROOMS
from callgrove.envs.functions import BadCall
from callgrove.envs.tasks import asking, seeded, with_tasks
from callgrove.envs.tool_loop import use_tools
from callgrove.protocols import Context
from callgrove.records import GivenReply, Task, ToolCall

THINGS = (
    "lamp chair book clock radio mirror ladder pillow basket kettle guitar camera blanket hammer "
    "laptop bucket towel vase broom piano"
).split()
# Each request, and with whom or what each thing should end up.
REQUESTS = {
    "Bring the {a} to {p}.": {"a": "p"},
    "{p} needs the {a}.": {"a": "p"},
    "Put the {a} next to the {b}.": {"a": "b"},
    "Wherever the {b} is, I want the {a} there too.": {"a": "b"},
    "Give {p} the {a} and the {b}.": {"a": "p", "b": "p"},
    "Swap the {a} and the {b}.": {"a": "b", "b": "a"},
}


class House:
    def __init__(self, rooms: Mapping[str, str], others: Iterable[str] = ()) -> None:
        self._known = {*ROOMS, *rooms.values(), *others}
        self.rooms, self.tools = dict(rooms), (self.find, self.move)

    async def find(self, name: str) -> str:
        """The room that a thing or a person is in."""
        if name not in self.rooms:
            raise BadCall(f"There is no {name}.")
        return self.rooms[name]

    async def move(self, thing: str, room: str) -> str:
        """Carry a thing to a room."""
        if thing not in self.rooms or thing in PEOPLE:
            raise BadCall(f"You cannot carry {thing}.")
        if room not in self._known:
            raise BadCall(f"{room} is not a room.")
        self.rooms[thing] = room
        return "ok"


def chores(count: Count = 4000) -> Iterator[Task]:
    asked = set()
    for name, rng in seeded(count):
        request, joins = rng.choice(list(REQUESTS.items()))
        cast = dict(zip("abcp", [*rng.sample(THINGS, 3), rng.choice(PEOPLE)], strict=True))
        rooms = dict(zip(cast.values(), rng.sample(ROOMS, len(cast)), strict=True))
        goal = rooms | {cast[thing]: rooms[cast[other]] for thing, other in joins.items()}
        if (request := request.format(**cast)) not in asked:
            asked.add(request)
            yield asking(name, request, rooms=rooms, goal=goal)


def solution(rooms: Mapping[str, str], goal: Mapping[str, str]) -> list[GivenReply]:
    """Look up where each thing is to go, then move it there, and say so."""
    moved = {thing: room for thing, room in goal.items() if rooms.get(thing) != room}
    finds = [ToolCall("find", {"name": name}) for name in rooms if rooms[name] in moved.values()]
    moves = [ToolCall("move", {"thing": thing, "room": room}) for thing, room in moved.items()]
    return [*finds, *moves, "Done."]


@with_tasks(chores)
async def household(task: Task, ctx: Context, *, turns: Count = 6) -> bool:
    """A task has the `rooms` that everything starts in, and their `goal`."""
    rooms, goal = (column(task, name, dict[str, str]) for name in ("rooms", "goal"))
    house = House(rooms, goal.values())
    replies = iter(solution(rooms, goal))
    await use_tools(task.messages, ctx, house.tools, turns=turns, solver=lambda _: next(replies))
    return bool(house.rooms == rooms | goal)
