import shutil

import pytest

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="package")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens a page at a width. It must fit, raise no error, and ask for nothing but `may_read`."""
    context, events, allowed = browser.new_context(), [], set()
    context.set_default_timeout(120_000)  # A busy machine is no failure.

    def open_page(path, width=1200, may_read=(), before=""):
        page = context.new_page()
        allowed.update(one.as_uri() for one in (path, *may_read))
        page.set_viewport_size({"width": width, "height": 800})
        page.add_init_script(before)
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", lambda error: events.append(error.stack))
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.evaluate(
            """Promise.all([...document.querySelectorAll("img[src]")].map(image => {
                image.loading = "eager";
                return image.decode();
            }))"""
        )
        return page

    yield open_page
    context.close()
    assert {*events} <= allowed
