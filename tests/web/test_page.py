"""Uses the page in a real browser."""

import gzip
import json
import shlex
import subprocess
from pathlib import Path

import onnx
import pytest
from site_driver import ROOT, SITE, Page, Server

RESNET = ROOT / "samples" / "resnet50.onnx"
UNET = ROOT / "samples" / "unet.onnx"
MARKUP = "</script><img src=x onerror=alert(1)><b>&amp;"
VERDICT = ".verdict b"
ERROR = ".answer .error"

LAYER = 'g (float[1,256] x) => (y) <float[256,256] w = {}> { ["/fc/MatMul"] y = MatMul(x, w) }'
DECODER = """g (int64[batch,sequence] input_ids) => (logits) <float[1000,64] table = {}, float[64,1000] head = {}> {
    hidden = Gather(table, input_ids)  logits = MatMul(hidden, head) }"""


def parsed(graph: str) -> onnx.ModelProto:
    return onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17], producer_name: "pytorch">' + graph)


def saved(model: onnx.ModelProto, path: Path) -> Path:
    path.write_bytes(model.SerializeToString())
    return path


def words_in_shell(line: str) -> list[str]:
    printed = subprocess.run(["sh", "-c", f"printf '%s\\0' {line}"], check=True, capture_output=True, text=True)
    return printed.stdout.split("\0")[:-1]


def test_a_change_of_batch_changes_the_verdict(page: Page) -> None:
    page.drop(RESNET)
    assert page.text(VERDICT) == "✓ Fits"
    assert page.read("#batch, #resolution", "placeholder") == ["1", "224"]
    page.fill("#batch", "256")
    page.settle()
    assert page.text(VERDICT) == "✗ Does not fit"
    assert "256×3×224×224" in page.text(".facts")
    assert page.text("#command") == "onnx-mem resnet50.onnx --batch 256 --mode train --device t4"
    assert page.evaluate("Chart.getChart(document.querySelector('.timeline canvas')).data.datasets.length") == 4
    assert page.read(".breakdown td")[0] == "layer1"
    assert "✓ fits" in page.read(".devices td")


def test_speed_is_shown_and_plotted_for_each_card_that_has_one(page: Page) -> None:
    page.drop(RESNET)
    page.settle()
    assert "samples/s at batch" in page.text(".estimate")
    labels = page.evaluate("Chart.getChart('speed-canvas').data.datasets[0].data.map(({label}) => label)")
    assert labels[0] == "Tesla T4" and len(labels) == 5


def test_advice_can_be_applied(page: Page) -> None:
    page.fill("#batch", "256")
    page.drop(RESNET)
    page.click(".changes button[aria-label*=accumulated]")
    page.settle()
    assert page.text(VERDICT) == "✓ Fits"
    assert page.read("#batch, #more", "value") == ["128", "--accumulate 2"]


def test_the_chart_offers_sizes_that_fit(page: Page) -> None:
    page.drop(RESNET)
    batches = [int(text.replace(",", "")) for text in page.read(".sizes button", "lastChild.data")]
    assert len(batches) > 5
    assert batches == sorted(set(batches), reverse=True)
    page.click(".sizes button:last-child")
    page.settle()
    assert f"{batches[-1]}×3×1024×1024" in page.text(".facts")
    assert page.text(VERDICT) == "✓ Fits"
    page.fill("#batch", str(batches[-1] + 1))
    page.settle()
    assert page.text(VERDICT) != "✓ Fits"


@pytest.mark.parametrize(
    ("field", "value"),
    [("mode", "inference"), ("precision", "amp"), ("optimizer", "sgd"), ("remat", "blocks"), ("device", "tpu-v5e")],
)
def test_each_setting_reaches_the_engine(page: Page, field: str, value: str) -> None:
    page.fill("#batch", "16")
    page.drop(UNET)
    before = page.text(".verdict")
    page.choose(f"#{field}", value)
    page.settle()
    assert not page.shows(ERROR)
    assert page.text(".verdict") != before
    assert f"--{field} {value}" in page.text("#command")


def test_only_the_last_of_quick_changes_is_drawn(page: Page) -> None:
    page.drop(RESNET)
    for batch in range(300, 270, -1):
        page.fill("#batch", str(batch))
    page.fill("#batch", "2")
    page.settle()
    assert "2×3×224×224" in page.text(".facts").split()
    assert page.read(".changes li") == []


def test_a_host_shows_loading_and_running_apart(page: Page) -> None:
    page.drop(RESNET)
    page.choose("#device", "cpu:2GiB")
    page.settle()
    assert page.text("#command") == "onnx-mem resnet50.onnx --mode inference --device cpu:2GiB"
    assert "loading" in page.text(".estimate") and "running" in page.text(".estimate")


def test_the_recording_of_a_script_opens_and_takes_another_batch(page: Page) -> None:
    page.drop(ROOT / "tests" / "run" / "fixtures" / "recording_v1.onnx")
    assert page.text(VERDICT) == "✓ Fits"
    assert not page.shows("#precision")
    page.fill("#batch", "1000000")
    page.settle()
    assert page.text(VERDICT) == "✗ Does not fit"
    assert page.text("#command") == "onnx-mem recording_v1.onnx --batch 1000000 --device t4"


def test_every_sample_opens(page: Page) -> None:
    names = page.read(".picker:first-of-type option", "value")[1:]
    assert sorted(names) == sorted(file.stem for file in (SITE / "samples").iterdir())
    for name in names:
        page.choose(".picker select", name)
        page.wait_for(f"document.title.startsWith('{name}.onnx')")
        page.settle()
        assert page.text(VERDICT) == "✓ Fits"


def test_a_model_of_open_sizes_starts_with_tokens(page: Page, tmp_path: Path) -> None:
    page.drop(saved(parsed(DECODER), tmp_path / "decoder.onnx"))
    assert (page.shows("#tokens"), page.shows("#resolution")) == (True, False)
    assert "--batch 1 --tokens 128" in page.text("#command")
    page.fill("#tokens", "300")
    page.settle()
    assert "input_ids 1×300" in page.text(".facts")
    assert page.read(".sizes small")[:4] == ["128", "256", "300", "512"]


def test_a_starting_size_gives_way_to_a_further_option(page: Page, tmp_path: Path) -> None:
    page.drop(saved(parsed(DECODER), tmp_path / "decoder.onnx"))
    page.fill("#more", "--input 3x50")
    page.press("Enter")
    page.settle()
    assert "input_ids 3×50" in page.text(".facts")


def test_two_models_lie_side_by_side(page: Page, tmp_path: Path) -> None:
    page.fill("#batch", "100")
    page.drop(RESNET, UNET, models=2)
    assert page.read(VERDICT) == ["✓ Fits", "✗ Does not fit"]
    assert len(set(page.read(".frontier", "getBoundingClientRect().top"))) == 1
    assert page.text("#command").startswith("onnx-mem compare resnet50.onnx unet.onnx --batch 100")
    # Another file of the same name, which takes other flags.
    page.drop(saved(parsed(DECODER), tmp_path / "resnet50.onnx"), on=".panel:last-child .answer", models=2)
    assert ["--tokens" in line for line in page.text("#command").splitlines()] == [False, True]
    page.click(".remove")
    page.settle()
    assert "input_ids" in page.text(".facts")


@pytest.mark.parametrize("content", [b"", b"not a model", RESNET.read_bytes()[:9000]], ids=["empty", "text", "cut"])
def test_a_broken_file_gets_the_command_lines_error(page: Page, tmp_path: Path, content: bytes) -> None:
    page.drop(UNET)
    (tmp_path / "broken.onnx").write_bytes(content)
    page.drop(tmp_path / "broken.onnx")
    assert page.text(ERROR).startswith("error: broken.onnx: ")
    assert "\n  help: " in page.text(ERROR)
    assert not page.shows(".verdict, .timeline, .advice")
    page.drop(UNET)
    assert (page.text(VERDICT), page.shows(ERROR)) == ("✓ Fits", False)


def test_a_folder_is_refused(page: Page, tmp_path: Path) -> None:
    page.drop(tmp_path)
    assert page.text(ERROR).startswith("error: ")
    page.drop(UNET)
    assert page.text(VERDICT) == "✓ Fits"


def test_a_wrong_setting_gets_the_command_lines_error(page: Page) -> None:
    page.drop(UNET)
    page.fill("#more", "--loss 'no such'")
    page.press("Enter")
    page.settle()
    assert "no such" in page.text(ERROR)
    assert shlex.split(page.text("#command"))[-2:] == ["--loss", "no such"]
    page.fill("#more", "--loss mse")
    page.press("Enter")
    page.settle()
    assert "loss mse" in page.text(".assumed")


def test_names_in_a_model_stay_text(page: Page, tmp_path: Path) -> None:
    model = parsed(LAYER)
    model.graph.input[0].name = model.graph.node[0].input[0] = MARKUP
    model.graph.node[0].name = f"{MARKUP} node"
    page.choose("#mode", "inference")
    page.drop(saved(model, tmp_path / "names.onnx"))
    assert MARKUP in page.text(".facts")
    assert page.text(".peak .code") == f"{MARKUP} node"
    assert page.read("img, .facts b, .peak b") == []
    model.graph.node[0].op_type = MARKUP
    page.drop(saved(model, tmp_path / "names.onnx"))
    assert MARKUP in page.text(ERROR)
    assert page.read("img, .error b") == []


@pytest.mark.parametrize(
    "name",
    ["<img src=x onerror=alert(1)>.onnx", """it's $(echo a) `echo b` "é" *.onnx""", "--help", "fit", "__proto__"],
)
def test_a_files_name_stays_text_and_one_word(page: Page, tmp_path: Path, name: str) -> None:
    page.drop(saved(parsed(LAYER), tmp_path / name))
    assert (page.text(".name"), page.text(VERDICT), page.read("img")) == (name, "✓ Fits", [])
    path = name if name.endswith(".onnx") else f"./{name}"
    assert words_in_shell(page.text("#command")) == ["onnx-mem", path, "--mode", "train", "--device", "t4"]


def test_the_command_is_copied(page: Page) -> None:
    page.send("Browser.grantPermissions", permissions=["clipboardReadWrite", "clipboardSanitizedWrite"])
    page.send("Emulation.setFocusEmulationEnabled", enabled=True)
    page.drop(UNET)
    page.click("#copy")
    page.wait_for("byId('copied').textContent")
    assert page.awaited("navigator.clipboard.readText()") == page.text("#command")


def test_external_data_beside_the_model_is_read(page: Page, tmp_path: Path) -> None:
    model = parsed("g (float[1,256] x) => (y) <int64[2] to = {4, 256}> { y = Expand(x, to) }")
    (shape,) = model.graph.initializer
    shape.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(shape), shape.name))
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)
    page.choose("#mode", "inference")
    page.drop(tmp_path / "net.onnx")
    assert page.shows(ERROR)
    page.drop(tmp_path / "net.data", tmp_path / "net.onnx")
    assert page.text(VERDICT) == "✓ Fits"


def field_head(number: int, length: int) -> bytes:
    """The start of a protobuf field of so many bytes."""
    head = bytearray([number << 3 | 2])
    while length >= 128:
        head.append(length & 127 | 128)
        length >>= 7
    return bytes([*head, length])


def write_sparse_model(path: Path) -> None:
    """Its one weight is 2 GiB of a hole. The nodes come after it, where an offset needs more than 31 bits."""
    weight_bytes = 2**31
    model = parsed("g (float[1,16384] x) => (y) { y = MatMul(x, w) }")
    nodes = model.graph.SerializeToString()
    model.ClearField("graph")
    tensor = onnx.TensorProto(name="w", data_type=onnx.TensorProto.FLOAT, dims=[16384, 32768]).SerializeToString()
    tensor += field_head(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, weight_bytes)
    graph = field_head(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(tensor) + weight_bytes) + tensor
    graph_head = field_head(onnx.ModelProto.GRAPH_FIELD_NUMBER, len(graph) + weight_bytes + len(nodes))
    with path.open("wb") as file:
        file.write(model.SerializeToString() + graph_head + graph)
        file.seek(weight_bytes, 1)
        file.write(nodes)


def test_a_model_of_2_gib_is_read_in_slices(page: Page, tmp_path: Path) -> None:
    write_sparse_model(tmp_path / "large.onnx")
    (worker,) = page.workers
    count_reads = """{
        const read = FileReaderSync.prototype.readAsArrayBuffer;
        self.bytesRead = 0;
        FileReaderSync.prototype.readAsArrayBuffer = function (blob) {
            bytesRead += blob.size;
            return read.call(this, blob);
        };
    }"""
    page.awaited(count_reads, worker)
    page.drop(tmp_path / "large.onnx")
    assert "weights 2.00 GiB" in page.read(".timeline .legend li")
    assert 0 < page.awaited("bytesRead", worker) < 2**20
    (tmp_path / "large.onnx").unlink()


def test_neither_the_page_nor_its_workers_can_reach_another_origin(page: Page, tmp_path: Path) -> None:
    page.drop(UNET)
    assert any(url.endswith("/engine.js") for url in page.urls), "the workers' requests are not watched"
    assert len(page.workers) == 2
    with Server(tmp_path) as other:
        attempt = f"fetch({json.dumps(other.url)}, {{mode: 'no-cors'}}).then(() => 'sent', () => 'refused')"
        assert [page.awaited(attempt, worker) for worker in (None, *page.workers)] == ["refused"] * 3
        assert other.requests == []
    # The refusals are in the console, and may be among the requests.
    page.settle()
    page.problems.clear()
    page.urls[:] = [url for url in page.urls if url != other.url]


def test_the_keyboard_is_enough(page: Page) -> None:
    def tab_to(selector: str) -> None:
        for _ in range(30):
            page.press("Tab")
            if page.evaluate(f"document.activeElement.matches({json.dumps(selector)})"):
                return
        pytest.fail(f"Tab does not reach {selector}")

    tab_to("#sample-buttons button")
    page.press("Enter")
    page.settle()
    tab_to("#batch")
    page.press("ArrowUp")
    page.settle()
    assert "2×3×224×224" in page.text(".facts")
    tab_to(".sizes button")
    page.press("Enter")
    page.settle()
    assert "×128×128" in page.text(".facts")
    tab_to("#copy")


def test_a_narrow_dark_screen_needs_no_sideways_scrolling(page: Page, server: Server) -> None:
    page.resize(360, 740)
    page.visit(server.url, scheme="dark")
    page.fill("#batch", "256")
    for files in ([RESNET], [RESNET, UNET]):
        page.drop(*files, models=len(files))
        assert page.read("html", "scrollWidth") == page.read("html", "clientWidth")
        assert page.read("section", "scrollWidth") == page.read("section", "clientWidth")
    assert page.read("html", "dataset.theme") == ["dark"]
    page.click("#theme")
    assert page.read("html", "dataset.theme") == ["light"]


def test_the_download_is_under_3_mb_compressed(page: Page, server: Server) -> None:
    page.drop(UNET)
    paths = {path.lstrip("/") or "index.html" for _, path in server.requests}
    assert "engine.wasm" in paths
    assert not any(path.startswith("samples/") for path in paths)
    assert sum(len(gzip.compress((SITE / path).read_bytes(), 6)) for path in paths) < 3_000_000
