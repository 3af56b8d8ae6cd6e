import json

import pytest
import support
from fastapi.testclient import TestClient

import callgrove as cg
from callgrove.tools.ui.app import dashboard
from callgrove.tools.ui.views import Runs

HERE, TOKEN = "http://127.0.0.1:8765", {"Authorization": "Bearer token"}


def client(folder, *, is_public=False):
    return TestClient(dashboard(Runs(folder), "token", is_public=is_public), HERE)


@pytest.mark.parametrize("route", ["plan", "start", "stop", "resume", "export", "play"])
def test_an_action_needs_the_token_and_this_origin(tmp_path, route):
    def status(**headers):
        return client(tmp_path).post(f"/api/{route}", json={}, headers=headers).status_code

    assert status(origin=HERE) == status(origin=HERE, Authorization="Bearer other") == 403
    assert status(**TOKEN) == status(origin="http://127.0.0.1:9", **TOKEN) == 403
    assert status(origin="http://other.test", host="other.test", **TOKEN) == 403
    assert status(origin=HERE, **TOKEN) == 400


def test_reading_needs_loopback_or_else_the_token(tmp_path):
    private, public = client(tmp_path), client(tmp_path, is_public=True)
    assert private.get("/api/runs").status_code == 200
    assert private.get("/api/runs", headers={"host": "other.test"}).status_code == 403
    assert public.get("/api/runs").status_code == 403
    assert public.get("/api/runs", headers={"host": "other.test", **TOKEN}).status_code == 200


def test_nothing_outside_the_folder_is_reached(settings, tmp_path):
    cg.train(settings, steps=1)
    (tmp_path / "runs").mkdir()
    inner, outer = client(tmp_path / "runs"), client(tmp_path)
    assert inner.get("/api/run", params={"name": "../run"}).status_code == 400
    assert (
        outer.get("/api/image", params={"name": "run", "file": "images/../run.json"}).status_code
        == 400
    )
    answer = inner.post(
        "/api/plan", json={"name": "../x", "fields": {}}, headers={"origin": HERE, **TOKEN}
    )
    assert "A run's name" in answer.json()["error"]


def test_curves_follow_the_file_and_a_damaged_run_hides_no_other(settings, tmp_path):
    out, web = cg.train(settings, steps=1).out, client(tmp_path)

    def steps():
        return [point[0] for point in web.get("/api/run?name=run").json()["curves"]["loss"]]

    assert steps() == [1]
    line = json.dumps({"step": 2, "loss": 1.0}) + "\n"
    for part, expected in ((line[:9], [1]), (line[9:], [1, 2])):
        with (out / "metrics.jsonl").open("a") as file:
            file.write(part)
        assert steps() == expected
    cg.train(out=out, resume=True, trust=True, steps=3)
    assert steps() == [line["step"] for line in support.training_lines(out)] == [1, 2, 3]
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad/run.json").write_text("{")
    assert [run["status"] for run in web.get("/api/runs").json()["runs"]] == [
        "finished",
        "unreadable",
    ]


def test_episodes_come_in_pages_and_a_bad_field_is_named(settings, tmp_path):
    cg.train(settings, steps=1, tasks_per_step=5)
    web = client(tmp_path)

    def episodes(**fields):
        return web.get("/api/episodes", params={"name": "run", "step": 1, **fields}).json()

    pages = [episodes(), episodes(page=1)]
    assert [(len(page["groups"]), page["more"]) for page in pages] == [(4, True), (1, False)]
    assert episodes(page=-1)["error"].startswith("page: ")
    assert "step or eval" in episodes(kind="other")["error"]
    resume = {"name": "run", "steps": 0}
    answer = web.post("/api/resume", json=resume, headers={"origin": HERE, **TOKEN})
    assert answer.json()["error"].startswith("steps: ")
