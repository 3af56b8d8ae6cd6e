import json
import shutil

import psutil
import support
from browsing import click, wait_for

import callgrove as cg
from callgrove.runs.folder import RunFolder

HTML = '<img src=x onerror="alert(1)"></script><script>alert(2)</script><b id="made">'
REWARD = f"""import support

def reward(task, episode):
    if episode.turns[0].sampled_ids[0] % 5 == 0:
        raise ValueError({HTML!r})
    return support.even_ids(task, episode)
"""


def put_html_in_a_reply(run):
    """A random model would never write it."""
    file = sorted(run.glob("episodes/step-*.jsonl"))[-1]
    rows = support.read_lines(file)
    turn, call = rows[0]["turns"][0], {"name": HTML, "arguments": {HTML: HTML}}
    turn["reply"] |= {"text": HTML, "tool_calls": [call], "parse_error": HTML}
    turn["sampled_ids"] = support.tokenizer().encode(HTML)
    support.write_lines(file, rows)


def assert_html_is_text(page):
    reply = page.locator(".reply").first
    reply.locator(".token").first.wait_for()
    assert reply.text_content() == HTML
    assert HTML in page.locator(".group .message").first.text_content()
    assert page.locator("#made, main img, main script").count() == 0


def test_from_starting_a_run_to_an_episode_that_holds_html(page, dashboard, tiny, tmp_path):
    rows = [{"messages": support.ask(f"{HTML} {n}")} for n in range(40)]
    (tmp_path / "reward.py").write_text(REWARD)
    (runs := tmp_path / "runs").mkdir()
    with dashboard(runs) as (address, _):
        page.goto(address)
        click(page, "New run")
        page.get_by_label("Name").fill("mine")
        page.get_by_label("Model").fill(tiny)
        page.get_by_label("Data").fill(support.write_lines(tmp_path / "my tasks.jsonl", rows))
        page.get_by_label("Reward", exact=True).fill(str(tmp_path / "reward.py"))
        page.get_by_label("More settings").fill(
            "steps=100000 sampling.max_tokens=6\nlimits.unscored=1"
        )
        click(page, "Show the plan", "button")
        assert "# Memory: about" in page.locator(".plan pre").text_content()
        assert not (runs / "mine").exists()
        click(page, "Start this run", "button")

        page.locator("svg[aria-label='reward/mean'] .line").wait_for(state="attached")
        click(page, "Stop", "button")
        wait_for(page, "interrupted")
        stopped = RunFolder(runs / "mine").info()["steps"]
        page.get_by_label("Resume until step").fill(str(stopped + 2))
        click(page, "Resume", "button")
        wait_for(page, "finished")
        assert len(support.training_lines(runs / "mine")) == stopped + 2
        click(page, "Export", "button")
        page.get_by_text("The last export is done").wait_for()
        assert (runs / f"mine/exports/step-{stopped + 2}-hf/model.safetensors").exists()

        put_html_in_a_reply(runs / "mine")
        click(page, "Episodes")
        assert_html_is_text(page)
        assert page.get_by_text("advantage").count() > 0
        for label, status in (("Unscored", "unscored"), ("Failed", "wrong")):
            click(page, label)
            page.locator(f"a[aria-current]:text-is('{label}')").wait_for()
            assert set(page.locator("article .badge").all_text_contents()) == {status}
        assert page.locator("#made, main img").count() == 0


def test_runs_are_compared_and_a_report_stands_alone(page, dashboard, settings, tmp_path):
    rows = [{"messages": support.ask(f"{HTML} {n}")} for n in range(20)]
    for name, lr in (("a", 0.01), ("b", 0.002)):
        cg.train(settings, data=rows, out=tmp_path / "runs" / name, optim={"lr": lr})
    with dashboard(tmp_path / "runs") as (address, _):
        page.goto(address)
        for name in "ab":
            page.get_by_label(f"Compare {name}").check()
        click(page, "Compare", "button")
        page.locator("h1:text('Compared')").wait_for()
        assert page.locator("td").all_text_contents() == ["optim.lr", "0.01", "0.002"]
        assert page.locator("svg[aria-label='reward/mean'] .line").count() == 2

    put_html_in_a_reply(tmp_path / "runs/a")
    support.document("report", tmp_path / "runs/a", "--out", tmp_path / "a.html")
    shutil.rmtree(tmp_path / "runs")
    page.goto((tmp_path / "a.html").as_uri())
    page.locator("svg[aria-label='reward/mean']").wait_for()
    click(page, "Held-out tasks")
    assert "→" in page.locator(".large").first.text_content()
    click(page, "Episodes")
    assert_html_is_text(page)


def test_a_long_run_opens_without_being_loaded(page, dashboard, settings):
    out = cg.train(settings, steps=1, tasks_per_step=2, group_size=5).out
    line, episodes = (
        support.read_lines(out / "metrics.jsonl")[1],
        (out / "episodes/step-000001.jsonl").read_bytes(),
    )
    steps = range(1, 10_001)
    support.write_lines(
        out / "metrics.jsonl", (line | {"step": s, "reward/mean": 9.0 * (s == 777)} for s in steps)
    )
    for step in steps:
        (out / f"episodes/step-{step:06d}.jsonl").write_bytes(episodes)
    assert episodes.count(b"\n") * len(steps) == 100_000
    answers = []
    page.on("response", answers.append)
    with dashboard(out) as (address, server):
        page.goto(address)
        click(page, "run")
        page.locator("svg[aria-label='reward/mean']").wait_for()
        before = psutil.Process(server.pid).io_counters().read_chars
        page.goto(f"{address.partition('#')[0]}#run=run&tab=episodes&step=7777")
        page.locator("article").nth(9).wait_for()
        assert psutil.Process(server.pid).io_counters().read_chars - before < 5e6
        bodies = [answer.body() for answer in answers if "/api/run?" in answer.url]
    assert max(map(len, bodies)) < 1e6
    points = json.loads(bodies[0])["curves"]["reward/mean"]
    assert (len(points), points[-1][0], max(point[3] for point in points)) == (400, 10_000, 9)
