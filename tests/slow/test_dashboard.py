"""The dashboard, in headless Chromium."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tercet.net import streams

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"
REWARD = f"""
import os, time
def score(completions, id, trainer_state, log_extra, **_):
    while trainer_state.global_step == 7 and not os.path.exists("go"):
        time.sleep(0.05)
    log_extra("note", [{MARKUP!r}] * len(completions))
    return [float(id[0] == "b" and place == 0) for place in range(len(completions))]
"""
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-gpu"]


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        chromium = shutil.which("chromium")
        assert chromium, "Chromium is needed"
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET, chromium_sandbox=os.geteuid() != 0)
        yield browser.new_page(viewport={"width": 1280, "height": 900})
        browser.close()


def test_a_live_run_is_shown_beside_a_finished_one_and_text_stays_text(project, page):
    rows = [{"id": name, "question": f"what is {name[0]}?"} for name in ("a", "b", MARKUP)]
    project.write_tasks("train.jsonl", [*rows, {"id": "long", "question": "a" * 600}])
    project.write_tasks("test.jsonl", rows[:1])
    project.write("rewards.py", REWARD)
    project.set(steps=8, tasks={"path": "train.jsonl", "prompt": "question"}, eval={"path": "test.jsonl", "every": 3})
    project.set(algorithm={"kl_loss": 0.1}, rewards=[{"fn": "rewards.py:score", "name": MARKUP}])
    project.run("run_dir=earlier", "steps=2")
    launcher = project.start()
    project.wait_for_step(7)
    streams.connect_blocking(f"redis://{project.services('redis')[0]['address']}").xadd(
        streams.EXPERIENCES, {"group": "?"}
    )
    url = re.search(r"http://\S+", project.launch("ui", "run", "earlier", "--port=0").stdout.readline())[0]
    trouble, asked = [], []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("request", lambda request: asked.append(request.url))
    expect.set_options(timeout=30_000)

    page.goto(url)
    expect(page.locator("#charts canvas")).to_have_count(10)
    for text in ("earlier: rollout/reward", f"run: rollout/reward/{MARKUP}", "run: actor/kl", "run: eval/reward"):
        expect(page.locator("#charts")).to_contain_text(text)
    expect(page.locator("#warnings")).to_contain_text("replies are cut short")
    page.select_option("#another", "actor/grad_norm")
    expect(page.locator("#charts canvas")).to_have_count(11)

    page.click("text=Timeline")
    expect(page.locator(".track .training")).to_have_count(7)
    expect(page.locator(".track .sampling")).to_have_count(7)
    expect(page.locator("#verdict")).to_contain_text("The explorers wait for weights")

    page.click("text=Health")
    for text in ("prompt_too_long", "the prompt has 604 tokens", "the message is not a map", "assignments leased"):
        expect(page.locator("#reports")).to_contain_text(text)
    expect(page.locator("#reports td", has_text=re.compile("^up$"))).to_have_count(6)

    page.click("text=Rollouts")
    expect(page.locator("#found")).to_have_text("1\N{EN DASH}50 of 84 experiences")
    page.click("#older")
    expect(page.locator("#experiences tr")).to_have_count(1 + 34)
    page.fill("[name=min_reward]", "0.5")
    expect(page.locator("#found")).to_contain_text("of 7 experiences")
    page.fill("[name=step]", "3")
    expect(page.locator("#experiences tr")).to_have_count(2)
    page.click("text=Clear")
    page.get_by_role("button", name=MARKUP).first.click()
    expect(page.locator("#found")).to_contain_text("of 28 experiences")
    expect(page.locator("#history canvas")).to_have_count(1)
    page.get_by_title("Show its group").first.click()
    expect(page.locator("#group .replies .tokens")).to_have_count(4)
    expect(page.locator("#group")).to_contain_text(f'{{"note":"{MARKUP}"}}')
    expect(page.locator("#group .tokens").first).to_have_text("<s><user>what is <unk>?</s><assistant>")
    assert page.locator("#group .trained").first.get_attribute("title").startswith("log-probability -")

    project.write("go", "")
    project.finish(launcher)
    expect(page.locator("#state")).to_have_text("Step 8 of 8: finished")
    page.select_option("[name=finish_reason]", "length")
    cut = sum(row["finish_reason"] == "length" and row["task_id"] == MARKUP for row in project.dump())
    expect(page.locator("#found")).to_contain_text(f"of {cut} experiences")
    assert not trouble and not page.locator("img").count() and all(address.startswith(url) for address in asked)
    assert page.request.get(f"{url}api/runs", headers={"Host": "elsewhere.example"}).status == 400
    assert page.request.get(f"{url}api/runs/0/rollouts?step=x").status == 400
