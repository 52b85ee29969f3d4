"""The page in headless Chromium, under its own Content-Security-Policy."""

import pytest

from tests.test_diagnostics.test_report.folders import (
    HOSTILE,
    HOSTILE_AS_SHOWN,
    evaluated_run,
    hostile_run,
    sample,
    write_run,
)
from thinkrl.diagnostics.report.page import write_report

pytestmark = pytest.mark.integration


@pytest.fixture
def show(page, tmp_path):
    """Opens the report of some runs. An error, a refusal or a request fails the test."""
    out, events = tmp_path / "page.html", []

    def note(event):
        if getattr(event, "url", None) != out.as_uri():
            events.append(event)

    def open_report(*runs, width=1200):
        write_report(runs, out)
        page.set_viewport_size({"width": width, "height": 900})
        page.goto(out.as_uri())

    for kind in ("pageerror", "console", "request"):
        page.on(kind, note)
    yield open_report
    page.evaluate("new Promise(requestAnimationFrame)")
    for kind in ("pageerror", "console", "request"):
        page.remove_listener(kind, note)
    assert events == []


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def chart(page, title):
    found = page.locator("figure", has=page.get_by_text(title, exact=True)).first
    found.locator("svg").wait_for()
    return found


def fits_the_window(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_finished_run(page, show, tmp_path):
    show(evaluated_run(tmp_path / "mine", [0.0] * 39 + [1.0], [1.0] * 21 + [0.0] * 19))
    assert texts(page, "#title, #about .tag") == ["mine", "Finished, 4 steps", "grpo"]
    assert texts(page, ".figures strong.good") == ["+0.500"]
    assert "Paired over 40 rows" in page.inner_text(".gain")
    assert texts(page, ".facts dd") == ["0.025 \u2192 0.525", "21 \u2191\u20021 \u2193", "50 s"]
    assert texts(page, ".timing li b") == ["40%", "8%", "24%", "20%", "8%"]
    assert page.is_visible("#findings .healthy")
    assert page.is_hidden("#thinned")

    reward = chart(page, "Reward")
    reward.locator(".plot").hover()
    assert texts(reward, ".read-out b") == ["Step 2", "0.2"]
    page.fill("#smoothing", "0.5")
    reward.locator(".plot").press("End")
    assert texts(reward, ".read-out b") == ["Step 4", "0.4", "0.525"]
    # (0.4 + 0.3 / 2 + 0.2 / 4 + 0.1 / 8) / (1 + 1 / 2 + 1 / 4 + 1 / 8)
    assert texts(reward, ".read-out small")[0] == "smoothed 0.327"
    page.check("#log-scale")
    assert texts(reward, "text.end") == ["0.01", "0.1", "1"]

    page.click("#previous")
    assert texts(page, ".completion .text") == ["answer at 3"] * 4
    assert texts(page, ".group:first-child .reward") == ["\u25bc 0", "\u25b2 1"]
    page.select_option("#sample-log", "eval_samples")
    page.click("#more-groups")
    assert page.locator(".group").count() == 24
    page.select_option("#sample-filter", "Worse than at first")
    assert texts(page, ".group .text") == ["question 39", "answer at 0", "answer at 4"]
    page.fill("#setting-search", "LEARNING")
    assert texts(page, "#settings dt, #settings dd") == ["learning_rate", "1e-06"]


def test_text_stays_text_wherever_it_is(page, show, tmp_path):
    name, name_as_shown = "<img src=x>\u202e\x1b\udcff", "<img src=x>\\u202e\\u001b\\udcff"
    folder = hostile_run(tmp_path / name, HOSTILE)
    show(folder, width=360)
    page.click("#more summary")
    shown = HOSTILE_AS_SHOWN
    assert page.title() == f"{name_as_shown} \u00b7 ThinkRL report"
    assert texts(page, "#title, #about bdi") == [name_as_shown, "grpo", shown]
    assert f"Reward '{shown}' keeps failing" in page.text_content("#findings")
    assert texts(page, "#other-charts figcaption b") == [shown]
    assert "__proto__always 7" in texts(page, "#constants div")
    assert "No finite value at 2 steps." in chart(page, "Loss").inner_text()
    assert texts(page, ".group header .prose") == [f"[image]\n{shown}", shown]
    assert texts(page, ".failure") == [f"{shown} failed: {shown}"]
    assert texts(page, ".completion .role") == ["assistant", shown, "assistant"]
    assert texts(page, ".call") == [f'{shown}({{"code":"1+1"}})']
    tags = ["failed", f"{shown} none", "__proto__ 2", f"{shown} {shown}"]
    assert texts(page.locator(".completion").first, ".tag") == tags
    assert fits_the_window(page)
    page.select_option("#sample-filter", "Cut off")
    assert texts(page, ".completion .text") == ["empty"]

    show(folder, evaluated_run(tmp_path / "plain", [0.0, 0.0], [1.0, 0.0]), width=360)
    chart(page, "Loss").locator(".plot").press("Home")
    assert texts(page, ".read-out bdi") == [name_as_shown]
    assert page.locator("img").count() == 0
    assert not set(page.text_content("main")) & set("\x00\x1b\u202e\ufffd")
    assert fits_the_window(page)


def test_runs_side_by_side(page, show, tmp_path):
    slow = evaluated_run(tmp_path / "slow", [0.0] * 4, [0.25] * 4)
    algorithm = {"name": "grpo", "learning_rate": 0.5}
    show(slow, evaluated_run(tmp_path / "fast", [0.0] * 4, [1.0] * 4, algorithm=algorithm))
    assert texts(page, ".change b, .against b") == ["+0.250", "+1.000", "+0.750"]
    folders = ["train.output_dir", str(tmp_path / "slow"), str(tmp_path / "fast")]
    rates = ["algorithm.learning_rate", "1e-06", "0.5"]
    assert texts(page, "#settings tr + tr > *") == [*rates, *folders]
    page.uncheck("#differences")
    assert page.locator("#settings tr").count() == 7
    lines = chart(page, "Reward").locator("path.line")
    assert lines.count() == 4
    page.click("#legend button >> nth=0")
    assert lines.count() == 2


def test_a_long_live_run_says_what_is_thinned_and_leads_to_its_diagnosis(page, show, tmp_path):
    metrics = [{"step": s, "loss": s, "skipped_updates": int(s == 777)} for s in range(1, 2001)]
    samples = [sample(step) for step in range(1, 2001)]
    show(write_run(tmp_path / "run", metrics, samples, train={"steps": 5000}))
    assert "Unfinished, at step 2,000 of 5,000" in page.inner_text("#about")
    assert "No held-out result" in page.inner_text(".gain")
    assert "mean of up to 2 steps" in page.inner_text("#thinned")
    assert "The samples are thinned" in page.inner_text("#sample-note")
    assert chart(page, "Loss").locator(".band, .finding").count() == 2
    assert texts(page, "#findings b") == ["Skipped updates, at step 777"]
    page.click("text=Read its samples")
    assert texts(page, ".completion .text") == ["answer at 777"]


def test_an_offline_run_and_one_that_has_only_begun(page, show, tmp_path):
    first = {"step": 0, "eval/loss": 0.7, "eval/accuracy": 0.5}
    last = {"step": 4, "loss": 0.4, "eval/loss": 0.5, "eval/accuracy": 0.75}
    show(write_run(tmp_path / "dpo", [first, last | {"eval/length_accuracy": 0.6}]))
    assert texts(page, ".gain h2, .figures *") == ["Held-out accuracy, step 0 to 4", "+0.250"]
    assert texts(page, ".facts dd") == ["0.500 \u2192 0.750", "0.600"]
    assert texts(page, "#main-charts code") == ["loss, eval/loss", "eval/accuracy"]
    assert page.is_hidden("#samples")

    show(write_run(tmp_path / "evaluated", [first]))
    assert "Only step 0 has been evaluated" in page.inner_text(".gain")
    show(write_run(tmp_path / "new"))
    assert page.inner_text("#main-charts") == "No step is logged yet."
    assert texts(page, "#findings li") == []


def test_the_policy_refuses_a_script_that_is_not_the_pages_own(page, tmp_path):
    out = tmp_path / "page.html"
    write_report([write_run(tmp_path / "run")], out)
    out.write_text(out.read_text().replace("</body>", "<script>document.title = 'ran'</script>"))
    page.goto(out.as_uri())
    assert page.title() == "run \u00b7 ThinkRL report"


def test_each_reward_and_each_limit_has_its_own_figure(show, page, tmp_path):
    def evaluation(step, math):
        line = {"reward": math, "truncated": 0.8125, "out_of_turns": 0.25, "unscored": 0}
        for label, mean in (("math", math), ("rare", None)):
            line |= {f"reward/{label}/mean": mean, f"reward/{label}/failures": 0}
        return {"step": step} | {f"eval/{name}": value for name, value in line.items()}

    show(write_run(tmp_path / "run", [evaluation(0, 0.0625), evaluation(4, 0.5)]))

    assert texts(page, ".facts div")[1:] == [
        "Completions cut off81.3% \u2192 81.3%",
        "Out of turns25% \u2192 25%",
        "Reward 'math'0.063 \u2192 0.500",
        "Reward 'rare'none \u2192 none",
    ]
