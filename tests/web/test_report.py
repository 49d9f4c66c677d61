"""The load tester's report, as a browser lays it out."""

from headrace.app.loadtest.results import Spread
from tests.loadtest.test_report import page as report
from tests.loadtest.test_report import stage

CLIPPED = """(labels) => labels.filter((label) => {
    const [inner, outer] = [label.getBBox(), label.ownerSVGElement.viewBox.baseVal];
    const [right, bottom] = [inner.x + inner.width, inner.y + inner.height];
    return inner.x < 0 || inner.y < 0 || right > outer.width || bottom > outer.height;
}).map((label) => label.textContent)"""


def test_no_label_of_a_plot_is_clipped(browser):
    seconds = {"ttft": 0.95, "tpot": 0.00011, "latency": 1100}
    times = {name: Spread(median=time, p90=time, p99=time) for name, time in seconds.items()}
    with browser.new_page() as page:
        page.set_content(str(report(stage(1024, 22_000).model_copy(update=times))))
        labels = page.locator(".p90 svg text")
        assert any("1,000" in label for label in labels.all_text_contents())
        assert labels.evaluate_all(CLIPPED) == []
