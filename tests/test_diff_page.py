import html
import shutil

import pytest
from support import normal, parse

import onnxfuse

MARKUP = '</script></template><img src=x onerror="window.ran=1">&amp;\\N'
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def models():
    model = parse(
        """g (float[N,64,256] x, float[N,64,256] skip) => (float[N,64,256] y) {
            biased = Add(x, bias)
            active = Relu(biased)
            joined = Add(active, skip)
            same = Identity(joined)
            product = MatMul(same, w)
            [gate] gate = Sigmoid(product)
            gated = Mul(product, gate)
            y = MatMul(gated, w)
        }""",
        bias=normal(256),
        w=normal(256, 256),
    )
    for number, node in enumerate(model.graph.node):
        node.name = f"{node.name}{MARKUP}{number}"
    model.graph.input[0].name = model.graph.node[0].input[0] = MARKUP
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "<b>"
    return model, onnxfuse.optimize(model, check=False).model_proto


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if CHROMIUM is None:
        pytest.skip("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page, and fails the test if it logs an error or asks for anything else."""
    page, trouble = browser.new_page(), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on("request", lambda r: r.url.endswith("page.html") or trouble.append(r.url))

    def open_page(text):
        (tmp_path / "page.html").write_text(text, "utf-8")
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield open_page
    page.close()
    assert not trouble


@pytest.fixture(scope="module")
def report(models):
    return onnxfuse.diff(*models).to_html()


def test_the_page_is_deterministic_and_escaped(models, report):
    assert report == onnxfuse.diff(*models).to_html()
    assert "<img" not in report
    assert html.escape(MARKUP) in report


def test_a_region_has_drawings_and_source(visit, report):
    page = visit(report)
    assert page.inner_text(".formula") == "y = relu(x + bias) + skip"
    assert sorted(page.locator("g.inner .title").all_text_contents()) == ["Add", "Add", "Relu"]
    assert page.locator("g.fused .title").all_text_contents() == ["BiasActivationAdd"]
    assert "f32[N,64,256]" in page.locator("g.end .note").all_text_contents()
    assert page.text_content("g.outer .title") == "MatMul"
    page.click("text=CUDA source")
    assert "__global__" in page.inner_text("details pre")


def test_every_entry_is_reached_by_keyboard_and_shows_names_as_text(visit, report):
    page = visit(report)
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    titles = []
    for _ in page.get_by_role("tab").all():
        for _ in page.get_by_role("option").all():
            titles.append(page.inner_text("#detail h2"))
            assert MARKUP in page.text_content("#detail")
            page.keyboard.press("ArrowDown")
        page.keyboard.press("ArrowRight")
    assert titles == page.locator("[role=option] b").all_text_contents()
    assert titles[-3:] == ["Removed Identity", "MatMul", "MatMul"]  # why not, for each provider
    assert page.evaluate("[window.ran, document.images.length]") == [None, 0]


def test_search_finds_a_region_by_a_node_that_it_replaced(visit, report):
    page = visit(report)
    page.keyboard.press("/")
    page.keyboard.type("GATE</script")
    assert page.get_by_role("option").count() == 1
    assert page.inner_text(".formula") == "y = x * sigmoid(x)"
    page.keyboard.type(" absent")
    assert page.is_visible("#empty")


def test_light_and_dark(visit, report):
    page = visit(report)
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light
    page.click("#theme")
    assert page.evaluate(background) == light


def test_equal_models_have_a_page_too(visit, models):
    assert "No differences." in visit(onnxfuse.diff(models[0], models[0]).to_html()).inner_text("p")


def test_results_show_themselves_in_a_notebook(visit, models):
    for result in (onnxfuse.diff(*models), onnxfuse.optimize(models[0], check=False)):
        frame = visit(f"<!DOCTYPE html>{result._repr_html_()}").frame_locator("iframe")
        assert frame.locator("#detail h2").inner_text() == "BiasActivationAdd"


def test_a_region_that_is_gone_is_drawn_in_reverse(models):
    text = onnxfuse.diff(*reversed(models)).to_html()
    assert "BiasActivationAdd (unfused)" in text
    assert text.index('class="fused"') < text.index('class="inner"')
