"""Uses the HTML report in a real browser. Every test also fails on any console error."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import onnx
import pytest
from browser import CHROMIUM, Browser

import onnx_mem

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")

NAMES = "#tensor-table td:nth-child(1)"
SIZES = "#tensor-table td:nth-child(6)"
TIMELINE = "Chart.getChart('timeline-canvas')"

Show = Callable[..., Browser]


@pytest.fixture(scope="module")
def browser(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Browser]:
    running = Browser(tmp_path_factory.mktemp("profile"))
    yield running
    running.close()


@pytest.fixture
def show(browser: Browser, tmp_path: Path) -> Iterator[Show]:
    def open_report(*models: Any, scheme: str = "light", **options: Any) -> Browser:
        onnx_mem.html_report(*models, **options).save(tmp_path / "report.html")
        browser.open(tmp_path / "report.html", scheme=scheme)
        return browser

    browser.problems.clear()
    yield open_report
    assert browser.problems == []


def sizes(page: Browser) -> list[int]:
    return [int(title.split()[0].replace(",", "")) for title in page.read(SIZES, "title")]


def test_the_tensor_table_sorts_and_filters(show: Show, samples: Path) -> None:
    page = show(samples / "resnet50.onnx", mode="train", batch=16, device="t4")
    largest = sizes(page)
    assert largest == sorted(largest, reverse=True)
    page.click("#sort-bytes")
    assert sizes(page) == sorted(sizes(page))
    assert sizes(page)[0] < largest[-1]
    page.type("#search", "LAYER2.1 16x128x28x28")
    rows = page.read("#tensor-table tbody tr")
    assert rows
    assert all("layer2.1" in row and "16×128×28×28" in row for row in rows)


def test_the_tensors_alive_at_the_peak_add_up_to_it(show: Show, skip_model: onnx.ModelProto) -> None:
    page = show(skip_model, input=(1, 256), mode="inference", no_reuse=True)
    page.click("#sort-name")
    assert page.read(NAMES) == ["a", "b", "x", "y"]
    page.click("#alive")
    assert (page.read(NAMES), sum(sizes(page))) == (["a", "b", "y"], 3 * 1024)


def test_markup_in_a_name_stays_text(show: Show, markup_model: onnx.ModelProto, markup: str) -> None:
    page = show(markup_model, input=(1, 256), mode="inference", no_reuse=True)
    assert markup in page.read(NAMES)
    assert page.read("#peak-note .code") == [markup]
    assert page.read("#tensors b, #peak-note b, body > b") == []


def test_an_overview_switches_scenario_and_theme(show: Show, samples: Path) -> None:
    page = show(samples / "unet.onnx", scheme="dark", batch=8)
    assert page.read("#scenario")[0].startswith("training")
    assert page.evaluate("Chart.getChart('remat-canvas').data.datasets[1].data.length") > 1
    page.click("#summary-table tbody td")
    assert page.read("#scenario")[0].startswith("inference")
    assert page.read("html", "dataset.theme") == ["dark"]
    page.click("#theme")
    assert page.read("html", "dataset.theme") == ["light"]


def test_a_sweep_is_a_map_of_what_fits(show: Show, samples: Path) -> None:
    page = show(samples / "unet.onnx", mode="train", batch=[1, 64], resolution=[64, 96, 512], device="t4")
    assert [text[0] for text in page.read("#sweep-map td")] == ["✓", "✓", "✓", "✓", "✓", "✗"]
    page.click("#sweep-map td.no")
    assert "64×3×512×512" in page.read("#subtitle")[0]


def test_a_comparison_lists_the_model_that_failed(show: Show, samples: Path, tmp_path: Path) -> None:
    page = show(samples / "unet.onnx", samples / "resnet50.onnx", tmp_path / "lost.onnx", mode="train", device="t4")
    assert page.read("#summary-table td:first-child") == ["unet.onnx", "resnet50.onnx"]
    assert "lost.onnx" in page.read("#errors li")[0]


def test_ten_thousand_nodes_are_thinned_without_losing_the_peak(show: Show) -> None:
    # The only tensor of twice the size lives for two steps.
    lines = [f"t{index + 1} = Tanh(t{index})" for index in range(10_000)]
    lines[7003] = "wide = Concat<axis = 0>(t7003, t7003)  t7004 = ReduceSum(wide, axes)"
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        chain (float[1, 256] t0) => (float[1, 256] t10000) <int64[1] axes = {{0}}> {{ {" ".join(lines)} }}""")
    page = show(model, mode="inference", no_reuse=True)
    drawn = page.evaluate(f"{TIMELINE}.data.datasets.at(-1).data.map((point) => point.y)")
    assert len(drawn) < 2000
    assert max(drawn) == 3 * 1024
    assert len(page.read(NAMES)) < 500
    page.drag("#timeline-canvas", 0.5, 0.6)
    assert 500 < page.evaluate(f"{TIMELINE}.scales.x.max - {TIMELINE}.scales.x.min") < 1500


def test_the_page_shows_the_other_answer_and_the_host(show: Show, samples: Path) -> None:
    page = show(samples / "vit_base.onnx", mode="train", batch=100, device="t4", shuffle_buffer=8192, host_ram="4GiB")
    assert page.read("#assumption-list li")[0].startswith("with --attention math")
    # 8192 samples of 3 x 224 x 224 floats.
    assert page.read("#host-table tr")[0].endswith("4.59 GiB")
    assert page.read("#host-table .no") == ["✗ does not fit"]


def test_speed_is_plotted_against_memory(show: Show, samples: Path) -> None:
    job = {"mode": "train", "batch": [8, 32], "device": "t4"}
    page = show(samples / "resnet50.onnx", **job)
    cards = [result.devices["t4"] for result in onnx_mem.compare(samples / "resnet50.onnx", **job)]
    plotted = page.evaluate("Chart.getChart('speed-canvas').data.datasets[0].data.map(({x, y}) => [x, y])")
    assert plotted == [[card.required_bytes, pytest.approx(card.samples_per_second)] for card in cards]
