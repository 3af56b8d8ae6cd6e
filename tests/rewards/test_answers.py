"""Rewards for numbers, mathematics, text, form and length."""

import pytest
import support
from support import episode

import callgrove as cg
from callgrove import rewards
from callgrove.rewards import latex


def task(answer=None, tools=(), **extra):
    return cg.Task("t", (), tools, answer, extra)


@pytest.mark.parametrize(
    ("text", "answer", "right"),
    [
        ("9 * 2 = 18\n#### 18", "18", True),
        ("It is 18.\n#### 17", "18", False),
        ("####\n$18.00.", 18, True),
        ("#### 1,200", "Work.\n#### 1200", True),
        ("#### 1,200", "1", False),
        ("#### -5", "-5", True),
        ("#### \u2212$5", "-5", True),
        ("#### -5", "5", False),
        ("#### 5", "-5", False),
        ("#### 1/2", "0.5", True),
        (r"So $\boxed{1{,}200}$ eggs in 3 days.", "1,200", True),
        (r"\boxed{\$18 \text{ dollars}}", "18", True),
        ("#### Step 1: eggs\n#### 2. Sell them\n#### **18** dollars", "18", True),
        ("#### 18\n#### 18.0", "18", True),
        ("#### 17\n#### 18", "18", False),
        ("#### 18\n#### 17", "18", False),
        ("#### 17, 18 or 19", "18", False),
        ("#### 16,17,18", "18", False),
        ("#### 17-18", "18", False),
        ("\\boxed{17}\n#### 18", "18", False),
        ("The answer is 17 or 18.", "18", False),
        ("The answer is 18. It took 3 steps.", "18", True),
        ("**Final answer:** 18", "18", True),
        ("Perhaps 17, 18.", "18", False),
        ("She makes 9 * 2 = $18.", "18", True),
        ("<think>#### 17</think><answer>18</answer>", "18", True),
        ("<think>#### 18", "18", False),
        ("#### " + "9" * 5000, "18", False),
        ("", "0", False),
        ("So she makes\n\\[\n9 \\times 2 = 18\n\\]", "18", True),
        ("The answer is 18 dollars for 9 eggs.", "18", True),
        ("The answer is 18 dollars or 17 dollars.", "18", False),
        (r"\boxed{18\text{ cm}^2}", "18", True),
        (r"\boxed{18\pi}", "18", False),
        ("To find the answer: 16-7 gives 9.\nSo she makes 18 dollars.", "18", True),
        ("#### \u20135", "5", False),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_gsm8k(text, answer, right):
    assert rewards.gsm8k(task(answer), episode(text)) is right


def test_the_last_number_of_a_reply_that_was_cut_off_is_no_answer():
    assert not rewards.gsm8k(task("18"), episode("First, 18", finish_reason="length"))


@support.needs_data
def test_gsm8k_agrees_with_every_published_label(tmp_path):
    file = support.DATA / "gsm8k" / "model_solutions.jsonl"
    solutions = [
        (number, value)
        for number, row in enumerate(support.read_lines(file))
        for value in row.values()
        if isinstance(value, dict)
    ]
    replies = [{"id": number, "reply": value["solution"]} for number, value in solutions]
    scores = support.document(
        "score", file, support.write_lines(tmp_path / "replies.jsonl", replies)
    )["scores"]
    assert len(scores) == 1200
    assert [score["correct"] for score in scores] == [value["is_correct"] for _, value in solutions]


@pytest.mark.parametrize(
    ("text", "answer", "right"),
    [
        (r"So \boxed{0.5}.", r"\frac{1}{2}", True),
        (r"\boxed{\dfrac{\sqrt{2}}{2}}", r"Thus $\boxed{\frac{1}{\sqrt2}}$.", True),
        (r"\boxed{\{3, 1\}}", r"\{1,3\}", True),
        (r"\boxed{(x+1)^2}", "x^2+2x+1", True),
        (r"\boxed{3}", r"\frac{1}{3}", False),
        (r"\boxed{1} or \boxed{2}", "2", False),
        (r"\boxed{1, 2}", "2", False),
        ("It is 2.", "2", False),
        ("So.\nAnswer: $34$", "34", True),
        (r"\boxed{2", "2", False),
        (r"\boxed{}", "2", False),
    ],
)
def test_math(text, answer, right):
    assert rewards.math(task(answer), episode(text)) is right


def test_math_runs_no_code_and_survives_an_answer_that_never_finishes(tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path / 'made'}').touch()"
    for text in (code, rf"\text{{{code}}}", rf"\begin{{pmatrix}}{code}\end{{pmatrix}}"):
        assert not rewards.math(task("1"), episode(rf"\boxed{{{text}}}"))
    assert not list(tmp_path.iterdir())
    with pytest.raises(cg.InputError, match="took over 1 s"):
        rewards.math(task("1"), episode(r"\boxed{9^{9^{9^{9}}}}"), seconds=1)
    assert rewards.math(task("2"), episode(r"\boxed{1+1}"))


def test_math_without_its_extra_is_refused_before_the_model_loads(settings, monkeypatch):
    monkeypatch.setattr(latex, "find_spec", lambda name: None)
    with pytest.raises(cg.InputError, match=r"pip install '.\[math\]'"):
        cg.train(**settings | {"reward": "math", "model": "no/such-model"})


def test_exact_and_regex():
    assert rewards.exact(task(["NYC", "New York"]), episode("<think>LA</think> New  York\n"))
    assert rewards.exact(task('["NYC", "New York"]'), episode("NYC"))
    assert not rewards.exact(task("[1, 2]"), episode("1"))
    assert not rewards.exact(task("York"), episode("york"))
    assert rewards.exact(task("York"), episode("york"), ignore_case=True)
    assert rewards.regex(task(r"^\d{4}$"), episode("2024"))
    assert not rewards.regex(task(), episode("soon"), pattern=r"\d")
    replies = ("Pick: B", "Pick: A", "Pick: A Pick: B", "B")
    picks = [rewards.regex(task("B"), episode(text), pattern=r"Pick: (\w)") for text in replies]
    assert picks == [True, False, False, False]


TOOLS = [support.tool("f", a="integer")]
ONE_CALL = [cg.ToolCall("f", {"a": 1})]


@pytest.mark.parametrize(
    ("text", "answer", "schema", "form"),
    [
        ("f(a=2)", ONE_CALL, 1, 1),
        ("f(a='2')", ONE_CALL, 0, 1),
        ("f()", ONE_CALL, 0, 1),
        ("f(a=2, b=3)", ONE_CALL, 0, 1),
        ("g(a=2)", ONE_CALL, 0, 1),
        ("f(a=1)\nf(a=2)", ONE_CALL, 0.5, 1),
        ("f(a=", ONE_CALL, 0, 0),
        ("I cannot.", ONE_CALL, 0, 0),
        ("I cannot.", [], 1, 1),
        ("f(a=1)", [], 0, 0),
        ("<think>Hm</think>f(a=1)", None, 1, 1),
        ("I cannot.", None, 0, 0),
    ],
)
def test_schema_and_format_pay_neither_for_abstaining_nor_for_spraying(text, answer, schema, form):
    given = task(answer, TOOLS), episode(text, TOOLS)
    assert (rewards.schema(*given).value, rewards.format(*given)) == (schema, form)


def test_schema_checks_a_json_reply_against_the_rows_own():
    given = task(schema='{"type": "array", "items": {"type": "integer"}}')
    replies = ("[1]", "```json\n[1]\n```", '["a"]', "[1")
    assert [rewards.schema(given, episode(text)).value for text in replies] == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("<think>a</think>\n<answer>b</answer>", 1),
        ("<answer>b</answer>", 0),
        ("<think></think><answer>b</answer>", 0),
        ("<think>a</think><answer> </answer>", 0),
        ("<think>a</think><answer>b</answer><answer>c</answer>", 0),
        ("<think>a</think><answer>b</answer> and more", 0),
    ],
)
def test_format_with_tags(text, value):
    assert rewards.format(task(), episode(text), tags=["think", "answer"]) == value


def test_length_penalties_do_not_pay_for_saying_less_than_is_free():
    episodes = [cg.Episode("e", (support.turn([], [1] * n),)) for n in (1, 10, 15, 20, 30)]
    assert [rewards.length(task(), e, free=10, limit=20) for e in episodes] == [0, 0, -0.5, -1, -1]
    ends = [episode("a", finish_reason=reason) for reason in ("stop", "length")]
    assert [rewards.truncated(task(), e) for e in ends] == [0, -1]
