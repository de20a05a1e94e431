import json
import shutil

import pytest

from captioner.cli import main
from captioner.report.page import render_page
from tests.runs import run_failing_command, run_training

MARKUP_TEXT = "</script><img src=x onerror=\"document.title='run'\"> &amp; $style"


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", errors.append)
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or errors.append(request.url))
    yield page
    assert not errors


@pytest.fixture(scope="module")
def report(run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    first = shutil.copytree(run, directory / "first", ignore=shutil.ignore_patterns("evaluation"))
    second = run_training(directory / "second", "generator=updown", "alignment=none", "snapshots=thinned")
    main(["report", str(first), str(second), "--out", str(directory / "report.html")])
    return directory / "report.html"


def read_content(report):
    return json.loads(report.read_text().partition('type="application/json">')[2].partition("</script>")[0])


def test_report_holds_the_runs_scores_and_no_absolute_path(report):
    content = read_content(report)
    metrics = json.loads((report.parent / "first/evaluation/val/metrics.json").read_text())
    assert [run["name"] for run in content["runs"]] == ["first", "second"]
    assert content["runs"][0]["intervals"] == metrics["intervals"]
    cider_scores = [image["entries"][0]["scores"]["CIDEr"] for image in content["images"]]
    assert sum(cider_scores) / len(cider_scores) == pytest.approx(metrics["CIDEr"], abs=1e-3)
    assert ["generator.kind", "multimodal_rnn", "updown"] in content["differences"]
    assert str(report.parent.parent) not in report.read_text()
    for entry in content["images"][0]["entries"]:
        assert all(
            len(entry[key]) == len(entry["caption"].split()) for key in ("boxes", "uncertainties") if key in entry
        )
    assert "uncertainties" in content["images"][0]["entries"][1]


def test_the_gallery_sorts_filters_and_highlights_regions(report, page):
    page.goto(report.as_uri())

    def read_scores():
        return [float(text) for text in page.locator(".card > p:first-of-type .score").all_inner_texts()]

    assert page.locator("#curves polyline").count() >= 6
    assert len(read_scores()) == 48
    page.click("#more")
    all_scores = read_scores()
    assert all_scores == sorted(all_scores, reverse=True)
    assert len(all_scores) == 50
    page.select_option("#order", "1")
    page.fill("#minimum", str(all_scores[10]))
    assert read_scores() == sorted(score for score in all_scores if score >= all_scores[10])

    page.fill("#minimum", "")
    page.fill("#text", "val-00003")
    (image,) = [image for image in read_content(report)["images"] if image["name"] == "val-00003.png"]
    assert page.locator(".region").is_hidden()
    page.locator(".word").nth(1).hover()
    region, photo = (page.locator(selector).bounding_box() for selector in (".region", ".photo"))
    x0, y0, x1, _ = image["entries"][0]["boxes"][1]
    actual = [region["x"] - photo["x"], region["y"] - photo["y"], region["width"]]
    assert [100 * length / photo["width"] for length in actual] == pytest.approx([x0, y0, x1 - x0], abs=1)


def test_user_text_is_not_interpreted_as_html(report, page, tmp_path):
    content = read_content(report)
    content["runs"][0]["name"] = content["differences"][0][1] = MARKUP_TEXT
    content["runs"][0]["scores"] |= {MARKUP_TEXT: 1, "constructor": 1}
    for image in content["images"]:
        image |= {"name": MARKUP_TEXT, "references": [MARKUP_TEXT]}
        image["entries"][0] = {"caption": MARKUP_TEXT, "scores": {"CIDEr": 1}}
    (tmp_path / "page.html").write_text(render_page(content))
    page.goto((tmp_path / "page.html").as_uri())
    assert page.title() == "captioner report"
    for selector in ("h1", "#differences", "#all-scores", ".caption", ".card summary", ".card li"):
        assert MARKUP_TEXT in page.locator(selector).first.text_content()


def test_out_must_have_an_html_suffix(run):
    assert ".html" in run_failing_command("report", run, "--out", run / "best.ckpt")
