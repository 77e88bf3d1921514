"""The catalogue page in a real browser."""

import ast
import shlex

import pytest
from playwright.sync_api import expect

import mldpfs
from mldpfs.api.search import describe
from tests.server.browser import launch_chromium, publish_shapes, wait_for_page
from tests.support.needs import require_program

MARKUP = "<img src=x onerror=window.ran=1>\"'</script><script>window.ran=1</script>"


@pytest.fixture(scope="module")
def browser():
    require_program("chromium", "install the chromium package")
    with launch_chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def store_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("page")
    return publish_shapes(directory, str(directory / "store"), 70)


@pytest.fixture(scope="module")
def server(store_path, serve_for_module):
    return serve_for_module(store_path)


@pytest.fixture
def page(browser, serve):  # after `serve`, so that it closes before its servers do
    """It must raise no error, break no rule of its own policy, and ask no other site for anything."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, errors, hosts = context.new_page(), [], set()
        page.on("pageerror", errors.append)
        page.on("console", lambda error: error.type == "error" and errors.append(error.text))
        page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
        expect.set_options(timeout=30_000)
        yield page
    assert [error for error in map(str, errors) if "the server responded with a status of 4" not in error] == []
    assert len(hosts) == 1


def open_route(page, server, route):
    page.goto("about:blank")
    page.goto(f"{server.url}/#/{route}")
    page.wait_for_selector("main > div")
    wait_for_page(page)


def test_search_leads_to_filtered_images(page, server, store_path):
    open_route(page, server, "")
    expect(page.locator(".card")).to_have_count(4)
    page.fill("#search", "classif LABEL")
    expect(page.locator(".card .title")).to_have_text(["shapes-train"])
    expect(page.locator(".card mark")).to_have_text(["label", "classif", "label"])
    page.click(".card .title")
    expect(page.locator(".grid img")).to_have_count(12)
    expect(page.locator("dd")).to_have_text(["CC0-1.0"])
    expect(page.locator(".legend > span")).to_contain_text(["train"])
    wait_for_page(page)
    assert page.evaluate("[...document.querySelectorAll('.grid img')].every(i => i.naturalWidth === 128)")

    squares = len(mldpfs.open(f"{store_path}/shapes-train").select(where="label = 'square'"))
    page.click(".bars a:text('square')")
    expect(page.locator("figcaption b")).to_have_text(["square"] * squares)
    page.fill("[name=where]", "lable = 1")
    page.press("[name=where]", "Enter")
    expect(page.get_by_role("alert")).to_contain_text("lable")

    open_route(page, server, "shapes/rows")
    page.click("text=Next")
    expect(page.get_by_text("49–70 of 70")).to_be_visible()
    page.click("button:text('Table')")
    expect(page.locator("tbody tr")).to_have_count(22)


def test_columns_history_and_lineage(page, server):
    open_route(page, server, "shapes@1.1.0/columns")
    expect(page.locator(".column b")).to_have_text(["path", "size", "data"])
    expect(page.locator(".histogram")).to_have_count(2)
    expect(page.locator(".constant")).to_have_text("Always 8 characters")
    page.click(".tabs >> text=history")
    expect(page.locator("tbody tr")).to_have_count(3)
    expect(page.locator(".changes [data-kind=added]")).to_contain_text("10 added006")
    page.click(".tabs >> text=lineage")
    page.click("button:text('Far')")
    expect(page.locator(".graph [data-kind=run]")).to_contain_text("tiny-cnn")
    corners = page.locator(".graph a").evaluate_all("boxes => boxes.map(box => box.getAttribute('transform'))")
    assert len(set(corners)) == len(corners) >= 7
    page.click(".graph [data-kind=annotation]")
    expect(page.locator("h1")).to_have_text("shapes:labels")


def test_snippets_are_copied_and_their_options_work(page, server, store_path):
    def copy_snippet(snippet_name):
        page.click(f"button:text-is('{snippet_name}')")
        page.click("button:text-is('Copy')")
        expect(page.get_by_text("Copied")).to_be_visible()
        return page.evaluate("navigator.clipboard.readText()")

    open_route(page, server, "shapes-train")
    ref = f"{server.url}/shapes-train@1.0.1"
    assert shlex.split(copy_snippet("Mount").splitlines()[-1]) == ["mldpfs", "mount", ref, "~/mnt/shapes-train@1.0.1"]
    assert 'label="label"' in ast.unparse(ast.parse(copy_snippet("TensorFlow"))).replace("'", '"')
    call = ast.parse(copy_snippet("PyTorch")).body[1].value
    options = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    batch = next(iter(mldpfs.Stream(call.args[0].value, **options)))
    assert (batch["label"].dtype.kind, set(batch["split"])) == ("i", {"train"})
    page.click("button:text-is('the store')")
    assert f"{store_path}/shapes-train@1.0.1" in copy_snippet("Mount")


def test_dataset_text_and_files_are_never_executed(page, serve, tmp_path, monkeypatch):
    monkeypatch.setenv("MLDPFS_AUTHOR", MARKUP)
    rows = [{"key": f"{MARKUP}{row}", f"{MARKUP} label": MARKUP, "split": MARKUP, "__proto__": "x"} for row in range(6)]
    mldpfs.write(rows[:3], "t", key="key", message=MARKUP)
    describe("t", MARKUP, ["<script>window.ran=1</script>"])
    ref = mldpfs.write(rows[3:], "t", append=True, message=MARKUP)
    mldpfs.terms("t", licence=MARKUP)
    mldpfs.record_run(MARKUP, ref)
    (tmp_path / "x.svg").write_text("<svg xmlns='http://www.w3.org/2000/svg' onload='window.ran=1'/>")
    (tmp_path / "x.png").write_text(MARKUP)
    mldpfs.import_data(str(tmp_path), "files")
    server = serve()
    for route in ("?q=img", "t", "t/rows", "t/columns", "t/history", "t/lineage", "files/rows?view=Table"):
        open_route(page, server, route)
        assert "files" in route or MARKUP in page.locator("main").text_content()
        assert not page.locator("main script, img[src=x], [role=alert]").count()
        assert page.evaluate("window.ran") is None
    for link in page.locator("a.binary").evaluate_all("links => links.map(link => link.href)"):
        with page.expect_download():
            page.evaluate("link => { location.href = link }", link)
    open_route(page, server, "t")
    assert ast.literal_eval(ast.parse(page.locator("pre").text_content()).body[1].value.keywords[-1].value) == [
        f"{MARKUP} label"
    ]
    page.click(".bars a")
    expect(page.locator("tbody tr")).to_have_count(6)


def test_page_handles_token_purpose_and_purge(page, serve):
    for values in ([1], [2, 3]):
        mldpfs.write({"email": values}, "t")
    mldpfs.terms("t", purposes=["research", "audit"], personal="email")
    mldpfs.purge("t@1.0.0", reason="withdrawn")
    server = serve(token="sesame")
    open_route(page, server, "t/rows")
    for token, outcome in {"wrong": "not this server's token", "sesame": "terms of use limit"}.items():
        page.fill("[name=token]", token)
        page.click("text=Sign in")
        expect(page.locator(".notice")).to_contain_text(outcome)
    assert not page.locator("td").count()
    page.select_option("[name=purpose]", "audit")
    page.click("text=Show the data")
    expect(page.locator("td")).to_have_text(["2", "3"])
    page.select_option("[aria-label=Version]", "t@1.0.0")
    expect(page.locator(".notice")).to_contain_text("withdrawn")
    expect(page.locator("tbody tr")).to_have_count(2)
