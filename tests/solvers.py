"""For each built-in environment, a script that solves it from what the model would see."""

import json
import re
from collections import deque
from itertools import permutations, product

from callgrove.envs.built_in.frozen_lake import Lake
from callgrove.envs.built_in.grid import MOVES
from callgrove.envs.built_in.household import REQUESTS
from callgrove.envs.built_in.sokoban import Warehouse
from callgrove.envs.built_in.sudoku import Puzzle


def call(name, /, **arguments):
    return f"{name}({', '.join(f'{k}={json.dumps(v)}' for k, v in arguments.items())})"


def board(seen):
    return seen.replace(" ", "")


def household(task):
    request = yield
    for form, joins in REQUESTS.items():
        if cast := re.fullmatch(re.sub(r"\{(\w)\}", r"(?P<\1>\\w+)", form), request):
            rooms = {}
            for other in dict.fromkeys(joins.values()):
                rooms[other] = yield call("find", name=cast[other])
            for thing, other in joins.items():
                yield call("move", thing=cast[thing], room=rooms[other])


def frozen_lake(task):
    for move in Lake(board((yield))).way():
        yield f"I think.\n{move.title()}."


def sokoban(task):
    house = Warehouse(board((yield)))
    frontier, seen = deque([(house.at, frozenset(house.boxes), [])]), set()
    while frontier[0][1] != house.targets:
        at, boxes, moves = frontier.popleft()
        for move in MOVES:
            house.at, house.boxes = at, set(boxes)
            house.push(move)
            if (state := (house.at, frozenset(house.boxes))) not in seen:
                seen.add(state)
                frontier.append((*state, [*moves, move]))
    for move in frontier[0][2]:
        yield f"<answer>{move}</answer>"


def sudoku(task):
    seen = yield
    while True:
        puzzle = Puzzle(board(seen))
        r, c = min(puzzle.empty(), key=lambda cell: len(puzzle.allowed(*cell)))
        seen = yield f"{r + 1} {c + 1} {min(puzzle.allowed(r, c))}"


def countdown(task):
    target, *numbers = re.findall(r"\d+", (yield))
    for (a, b, c), (first, second) in product(permutations(numbers), product("+-*", repeat=2)):
        if eval(text := f"({a} {first} {b}) {second} {c}") == int(target):
            yield f"{text} = {target}"


def bandit(task):
    paid = {}
    for arm in re.match(r"The arms are (.*?)\.", (yield))[1].split(", "):
        paid[arm] = int(re.search(r"paid (\d+)", (yield arm))[1])
    yield max(paid, key=paid.get)


def search(task):
    ask, firm = re.match(r"In which (\w+) was the founder of (\w+)", (yield)).groups()
    person = re.match(rf"{firm} was founded by (.*)\.", (yield call("search", query=firm)))[1]
    found = yield call("search", query=person)
    yield re.search(rf"{person} was born in (?P<town>\w+) in (?P<year>\d+)", found)[ask]


def shop(task):
    pattern = r"Buy me a (\w+) (\w+) (\w+) in size (\w), for at most \$(\d+)"
    colour, cloth, kind, size, budget = re.match(pattern, (yield)).groups()
    for number in map(int, json.loads((yield call("search", query=f"{colour} {kind}")))):
        seen = json.loads((yield call("view", number=number)))
        if seen["material"] == cloth and seen["price"] <= int(budget):
            yield call("buy", number=number, size=size)
            return


def sql(task):
    question = yield
    assert json.loads((yield call("query", sql="SELECT * FROM orders")))
    city, item = (
        re.search(r" ([A-Z]\w+)", question)[1],
        re.search(r"(\w+)( were sold|\?)", question)[1],
    )
    here = f"customer IN (SELECT id FROM customers WHERE city = '{city}')"
    if question.startswith("Who"):
        bought = f"SELECT customer FROM orders WHERE {here} AND item = '{item}'"
        yield f"```sql\nSELECT name FROM customers WHERE id IN ({bought}) GROUP BY name;\n```"
    elif "not for" in question:
        yield f"SELECT count(item) FROM orders WHERE {here} AND NOT item = '{item}'"
    else:
        yield f"SELECT total(amount) FROM orders WHERE {here} AND item = '{item}'"


def python_math(task):
    question = yield
    numbers = re.findall(r"\d+", question)
    programs = {
        "remainder": "{0} ** {1} % {2}",
        "digits": "sum(map(int, str({0} ** {1})))",
        "squares": "sum(n * n for n in range({0}, {1} + 1))",
        "ways": "math.comb({1}, {0})",
    }
    program = next(text for word, text in programs.items() if word in question).format(*numbers)
    yield (yield call("python", code=f"import math\nprint({program})")).strip()


def function_for(text):
    pattern = r"that are (.*) (\d), take each one (.*) (\d), and return (.*)\."
    kept, k, changed, m, given = re.search(pattern, text).groups()
    tests = {
        "over": "n > K",
        "under": "n < K",
        "multiples of": "not n % K",
        "not multiples of": "n % K",
    }
    value = {"plus": "n +", "times": "n *", "squared, minus": "n ** 2 -"}[changed]
    total = "sum" if "sum" in given else "sorted" if "order" in given else "list"
    body = f"{total}({value} {m} for n in numbers if {tests[kept].replace('K', k)})"
    return f"def solve(numbers):\n    print('noise')\n    return {body}\n"


def coding(task):
    yield f"Here:\n```python\n{function_for((yield))}```\nThat is all."


def repository(task):
    source = function_for((yield))
    file = (yield call("shell", command="grep -rl 'def solve' app")).strip()
    yield call("shell", command=f"cat > {file} <<'END'\n{source}END")
    assert "OK" in (yield call("shell", command="python3 -m unittest"))
