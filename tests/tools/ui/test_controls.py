"""Starting, stopping, resuming and exporting, in a real browser."""

import shutil
import subprocess
import sys

import pytest
import support
from browsing import click, open_run, press, wait_for, wait_for_a_refresh
from playwright.sync_api import expect
from processes import wait_until

import callgrove as cg
from callgrove.runs.folder import RunFolder

WAITS = """import os, pathlib, time, transformers

def load_model(name, **options):
    while pathlib.Path(__file__).with_name("hold").exists():
        pathlib.Path(__file__).with_name("held").touch()
        time.sleep(0.05)
    return transformers.AutoModelForCausalLM.from_pretrained(name, **options)
"""


def test_a_stopped_run_exports_and_so_does_each_later_step(page, dashboard, settings, tmp_path):
    def interrupt(line):
        raise cg.errors.Interrupted

    with pytest.raises(KeyboardInterrupt):
        cg.train(settings, on_step=interrupt)
    with dashboard(tmp_path) as (address, _):
        open_run(page, address, tab="episodes")
        expect(page.get_by_label("Weights").locator("option")).to_have_text(["step 1"])
        press(page, "Export")
        page.get_by_text("The last export is done").wait_for()

        press(page, "Export")
        expect(page.get_by_role("alert")).to_contain_text("has been exported already")
        press(page, "Dismiss")
        expect(page.get_by_role("alert")).to_have_count(0)

        press(page, "Resume")  # Its reward is the user's own, and nothing is ticked.
        wait_for(page, "finished")
        assert page.get_by_label("Step", exact=True).input_value() == "1"
        expect(page.get_by_label("Weights")).to_have_value("3")
        press(page, "Export")
        page.get_by_text("The last export is done").wait_for()
    exports = sorted(settings["out"].glob("exports/*/model.safetensors"))
    assert [file.parent.name for file in exports] == ["step-1-hf", "step-3-hf"]
    assert exports[0].read_bytes() != exports[1].read_bytes()


def test_stopping_a_copy_leaves_the_original_running(page, dashboard, settings, tmp_path):
    out = cg.train(settings, steps=1).out
    command = [sys.executable, "-m", "callgrove", "train", "--resume", out, "steps=100000"]
    with subprocess.Popen(command, cwd=support.ROOT / "tests") as original:
        try:
            wait_until(RunFolder(out).trainer)
            for name in ("run.json", "config.toml"):
                (tmp_path / "copy").mkdir(exist_ok=True)
                shutil.copy(out / name, tmp_path / "copy")
            with dashboard(tmp_path) as (address, _):
                open_run(page, address, "copy")
                wait_for(page, "killed")
                refusal = page.evaluate("post('stop', {name: 'copy'}).catch((e) => e.message)")
                assert "is not running" in refusal
                open_run(page, address)
                wait_for(page, "running")
                press(page, "Stop")
                wait_for(page, "interrupted")
        finally:
            original.kill()


def test_an_export_is_stopped_and_edited_code_needs_a_tick(page, dashboard, settings, tmp_path):
    (code := tmp_path / "loader.py").write_text(WAITS)
    out = cg.train(settings, steps=1, load_model=f"{code}:load_model").out
    (tmp_path / "hold").touch()
    with dashboard(tmp_path) as (address, _):
        open_run(page, address)
        press(page, "Export")
        wait_until((tmp_path / "held").exists)
        press(page, "Stop")
        page.get_by_text("The last export was stopped").wait_for()
        assert not list(out.glob("exports/*"))

        code.write_text(WAITS + "# Edited.")
        press(page, "Resume")
        page.get_by_text("The last resume failed").wait_for()
        expect(page.locator(".job pre")).to_contain_text('tick "Trust the code that it names"')
        page.get_by_label("Trust the code").check()
        (tmp_path / "held").unlink()
        press(page, "Resume")
        wait_until((tmp_path / "held").exists)
        wait_for(page, "starting")
        press(page, "Stop")
        page.get_by_text("The last resume was stopped").wait_for()


def test_the_live_log_keeps_its_place_and_a_stop_is_no_failure(page, dashboard, settings, tmp_path):
    cg.train(settings, steps=1)
    with dashboard(tmp_path) as (address, _):
        open_run(page, address)
        page.get_by_label("Resume until step").fill("100000")
        wait_for_a_refresh(page)
        expect(page.get_by_label("Resume until step")).to_be_focused()
        press(page, "Resume")
        page.get_by_text("The last resume is running").click()
        log = page.locator(".job pre")
        expect(log).to_contain_text(" 40/100000")
        page.wait_for_function("() => document.querySelector('.job pre').scrollTop > 100")
        log.focus()
        log.evaluate("(log) => log.scrollTo(0, 50)")
        before = len(log.text_content())
        wait_for_a_refresh(page)
        assert (log.evaluate("(log) => log.scrollTop"), len(log.text_content()) > before) == (
            50,
            True,
        )
        expect(log).to_be_focused()
        press(page, "Stop")
        page.get_by_text("The last resume was stopped").wait_for()
        wait_for(page, "interrupted")


def test_the_form_refuses_early_is_kept_and_its_run_stops(page, dashboard, settings, tmp_path):
    cg.train(settings, steps=1)
    (code := tmp_path / "loader.py").write_text(WAITS)
    (tmp_path / "hold").touch()
    with dashboard(tmp_path) as (address, _):
        page.goto(address)
        click(page, "New run")
        page.get_by_label("Model").fill(settings["model"])
        page.get_by_label("Data").fill(settings["data"])
        page.get_by_label("Reward", exact=True).fill("truncated")
        refused = {
            ("run", ""): "The name run is taken",
            ("a", "out=b"): "named both",
            ("", "out=/elsewhere/b"): "where this page keeps runs",
            ("a", "reward=calls"): "reward is in its own field",
        }
        for (name, more), message in refused.items():
            page.get_by_label("Name").fill(name)
            page.get_by_label("More settings").fill(more)
            press(page, "Show the plan")
            expect(page.get_by_role("alert")).to_contain_text(message)
        assert not list(tmp_path.glob(".ui/*"))

        more = "# A user's.\nout=second\nsteps = 7  # Few.\ndata.system='a # b'\n"
        more += f"load_model={code}"
        page.get_by_label("Name").fill("")
        page.get_by_label("More settings").fill(more)
        press(page, "Show the plan")
        for text in ("steps = 7", "a # b", "/second"):
            expect(page.locator(".plan pre")).to_contain_text(text)
        press(page, "Start this run")
        wait_for(page, "starting")
        press(page, "Stop")
        wait_for(page, "stopped")
        page.go_back()
        page.reload()
        expect(page.get_by_label("More settings")).to_have_value(more)


def test_the_list_has_results_and_forgets_a_deleted_run(page, dashboard, settings, tmp_path):
    out = cg.train(settings, steps=1, reward=lambda task, episode: 0.25).out
    lines = support.read_lines(out / "metrics.jsonl")
    support.write_lines(
        out / "metrics.jsonl", lines + [lines[1] | {"step": s} for s in range(2, 999)]
    )
    for name in "bc":
        shutil.copytree(out, tmp_path / name)
    with dashboard(tmp_path) as (address, _):
        page.goto(address)
        expect(page.locator("td:last-child")).to_have_text(["reward 0.25 at step 1"] * 3)
        for name in ("run", "b", "c"):
            page.get_by_label(f"Compare {name}").check()
        shutil.rmtree(tmp_path / "c")
        press(page, "Compare")
        expect(page.locator("svg[aria-label='reward/mean'] .line")).to_have_count(2)
