"""The page in headless Chromium."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from test_report import copy_of, edit, log_rows

import etude

import support
from support import train, write

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1200,900"
)
HOSTILE = "</pre></script>\"'><img src=x onerror=alert(1)><script>document.title=1</script>{{7*7}}&amp;"
# In pixels: each tick's label and place, and each point of each line.
GEOMETRY = """
const plot = [...arguments[0].querySelectorAll(".plot")].find((each) => each.offsetHeight);
const ticks = (axis, side) => [...plot.querySelectorAll(`.${axis}`)].map(
    (tick) => [tick.textContent, tick.firstChild.getBoundingClientRect()[side]]);
const lines = {};
for (const trace of plot.querySelectorAll(".trace:not(.trend)")) {
    const path = trace.firstChild, places = path.getAttribute("d").replace(/M[^L]*L/g, "").split(" ");
    lines[trace.dataset.name] = places.map((place) => {
        const point = new DOMPoint(...place.split(",")).matrixTransform(path.getScreenCTM());
        return [point.x, point.y];
    });
}
return [ticks("x", "x"), ticks("y", "y"), lines];
"""


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program or not (driver := shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in FLAGS.split() + ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens a copy of a page, alone in its folder. It may ask for nothing, and complain of nothing."""
    visited = set()

    def visit(page):
        Path("alone").mkdir(exist_ok=True)
        url = Path(shutil.copy(page, f"alone/{len(visited)}.html")).absolute().as_uri()
        visited.add(url)
        browser.get(url)

    browser.get_log("performance")
    yield visit
    assert browser.get_log("browser") == []
    messages = (json.loads(entry["message"])["message"] for entry in browser.get_log("performance"))
    asked = {
        each["params"]["request"]["url"] for each in messages if each["method"] == "Network.requestWillBeSent"
    }
    assert {url for url in asked if not url.startswith(("data:", "chrome:"))} == visited


def chart_in(browser, title):
    return browser.find_element(By.CSS_SELECTOR, f'.chart[data-title="{title}"]')


def read_off(browser, title, log=False):
    """Each line's points, as a reader would take them from the axes."""
    across, up, lines = browser.execute_script(GEOMETRY, chart_in(browser, title))

    def scale(ticks, log):
        values = [float(label.replace("k", "e3")) for label, _ in ticks]
        line = np.polynomial.Polynomial.fit([at for _, at in ticks], np.log(values) if log else values, 1)
        return lambda at: float(np.exp(line(at)) if log else line(at))

    x, y = scale(across, False), scale(up, log)
    return {name: [(x(left), y(top)) for left, top in points] for name, points in lines.items()}


def assert_drawn(points, curve):
    steps, values = np.array(points).T
    assert steps == pytest.approx(list(curve), abs=0.1)
    assert values == pytest.approx(list(curve.values()), abs=0.005 * max(curve.values()))


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map((each) => each.textContent)", selector
    )


def test_curves_are_where_the_numbers_say_in_each_view_and_under_the_pointer(browser, visit, trained):
    visit((run := trained()).report)
    losses = run.curve("train/loss")
    assert_drawn(read_off(browser, "loss")["training"], losses)
    assert_drawn(read_off(browser, "learning rate")[""], run.curve("train/lr"))
    chart = chart_in(browser, "loss")
    plot = chart.find_element(By.CSS_SELECTOR, ".plot > svg")
    webdriver.ActionChains(browser, duration=0).move_to_element(plot).perform()
    assert f"training {losses[40]:.5g} at step 40" in browser.find_element(By.ID, "tip").text
    _, logarithmic, late = chart.find_elements(By.CSS_SELECTOR, ".views label")
    logarithmic.click()
    assert_drawn(read_off(browser, "loss", log=True)["training"], losses)
    late.click()
    assert_drawn(read_off(browser, "loss")["training"], {step: losses[step] for step in range(41, 81)})


@pytest.mark.slow
def test_it_is_whole_on_a_phone_in_the_dark_without_scripts(browser, visit, trained):
    def emulate(method, **values):
        browser.execute_cdp_cmd(f"Emulation.{method}", values)

    emulate("setDeviceMetricsOverride", width=360, height=700, deviceScaleFactor=1, mobile=False)
    emulate("setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": "dark"}])
    emulate("setScriptExecutionDisabled", value=True)
    try:
        visit(trained().report)
        assert not browser.find_elements(By.ID, "tip")
        assert_drawn(read_off(browser, "loss")["training"], trained().curve("train/loss"))
        assert browser.execute_script("return document.documentElement.scrollWidth") <= 360
        ground = browser.find_element(By.TAG_NAME, "body").value_of_css_property("background-color")
        assert max(map(int, ground.removeprefix("rgba(").split(",")[:3])) < 60
    finally:
        emulate("setScriptExecutionDisabled", value=False)
        emulate("setEmulatedMedia", features=[])
        emulate("clearDeviceMetricsOverride")


def test_samples_labels_and_names_stay_text(browser, visit, tiny):
    short, name = tiny | {"train.steps": 1}, "<i>&amp;" if os.name == "posix" else "&amp;"
    writer = train(
        short | {"out": name, "data.seq_len": 128, "eval.samples.prompts": write("p.txt", HOSTILE)}
    )
    rows = [{"text": f"row {n}", "label": [HOSTILE, "b\u202e"][n % 3 > 0]} for n in range(60)]
    sorter = train(
        short | {"objective.name": "classify", "data.train": support.write_rows("rows.jsonl", rows)}
    )
    visit(writer.report)
    assert texts(browser, ".sample b")[0] == HOSTILE and browser.title == f"{name} · Etude"
    visit(sorter.report)
    assert texts(browser, ".heat tbody th") == [HOSTILE, "b\\u202e"]
    assert texts(browser, ".heat tbody td") == list(
        map(str, np.ravel(sorter.details["valid/confusion"]["counts"]))
    )
    assert not browser.find_elements(By.TAG_NAME, "img")
    visit(etude.report(writer, sorter, quiet=True))
    assert name in texts(browser, "h1")[0] and name in read_off(browser, "training loss")


@pytest.mark.slow
def test_spectrograms_are_inside_the_page(browser, visit, hums):
    small = {"model.layers": 1, "model.hidden": 32, "train.steps": 1, "model.audio.bands": 12}
    visit(train(small | {"data.train": hums}, "tera").report)
    assert browser.execute_script(
        "return [...document.images].map((each) => [each.alt, each.naturalWidth])"
    ) == [
        ["spectrograms, before training", 800],
        ["spectrograms, step 1", 800],
    ]


@pytest.mark.slow
def test_a_search_adds_its_frontier_until_the_run_is_replaced(browser, visit, tiny, monkeypatch):
    def milliseconds(networks, length, rounds=1):
        return [1 + each.architecture.layers * each.architecture.hidden / 10 for each in networks]

    monkeypatch.setattr("etude.workflows.search.milliseconds", milliseconds)
    monkeypatch.setattr("etude.workflows.search._MEASURED_SHAPES", 20)
    settings = tiny | {"out": "run", "train.steps": 3}
    run = train(settings, "supernet")
    found = etude.search(run, speedup=1.2, candidates=4, method="random", quiet=True)
    visit(run.report)
    lines = read_off(browser, "held-out loss against latency")
    tried = [(row["predicted_milliseconds"], row["score"]) for row in found["candidates"]]
    assert np.array(lines["candidate, at its predicted time"]) == pytest.approx(np.array(tried), rel=2e-3)
    assert lines["winner"][0] == pytest.approx((found["milliseconds"], found["score"]), rel=2e-3)
    for time, score in lines["frontier"]:
        assert not [own for own in tried if own[0] < 0.99 * time and own[1] < 0.998 * score]
    train(settings | {"seed": 1, "train.steps": 1}, "supernet", overwrite=True)
    assert Path(found["folder"]).is_dir() and "latency" not in run.report.read_text(encoding="utf-8")


def test_among_many_runs_the_best_have_colours_and_each_has_its_bar(browser, visit, trained):
    for n in range(12):
        run = copy_of(trained(), f"runs/r{n:02}")
        edit(run / "config.yaml", "\nseed: 0", f"\nseed: {n}")
        log_rows(run, [{"step": step, "train/loss": 20 - n - step} for step in (1, 2, 3)])
        score = {"valid/loss": 17 - n, "spreads": {"valid/loss": {"stderr": 0.5, "parts": 20}}}
        write(run / "summary.json", json.dumps({"status": "finished", "step": 3, "steps": 3} | score))
    visit(etude.report(quiet=True))
    lines = read_off(browser, "training loss")
    for n in range(12):
        assert_drawn(lines[f"r{n:02}"], {step: 20 - n - step for step in (1, 2, 3)})
    colours = browser.execute_script(
        "return [...document.querySelector('.plot').querySelectorAll('.trace')]"
        ".map((each) => [each.dataset.name, getComputedStyle(each.firstChild).stroke])"
    )
    best, rest = ({colour for name, colour in colours if (name >= "r04") == side} for side in (True, False))
    assert (len(best), len(rest), best & rest) == (8, 1, set())
    assert [row.split() for row in texts(browser, ".forest th")] == [
        [f"{n}", f"r{12 - n:02}"] for n in range(1, 13)
    ]
    first, second = (bar.rect for bar in browser.find_elements(By.CSS_SELECTOR, ".reach")[:2])
    assert first["width"] / (second["x"] - first["x"]) == pytest.approx(2.093, rel=0.1)  # t, for 19 degrees
    assert texts(browser, "#differences th") == ["seed"]
    browser.find_element(By.CSS_SELECTOR, ".roster .run-1").click()
    assert not browser.find_element(By.CSS_SELECTOR, ".plot .run-1").is_displayed()
