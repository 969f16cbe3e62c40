"""The inspector, as its user sees it."""

from playwright.sync_api import expect


def visit(page, gateway, tab="Complete", **fields):
    page.goto(gateway.url)
    expect(page.locator("#replicas li").first).to_be_visible()
    page.get_by_role("tab", name=tab).click()
    for name, value in fields.items():
        page.locator(f"[name={name}]").fill(str(value))


def run(page):
    page.get_by_role("button", name="Run").click()
    finished(page)


def finished(page):
    expect(page.locator("#result[aria-busy=false] dd, #error:visible").first).to_be_visible()


def tokens(scope):
    return scope.locator(".token")


def number(text):
    return float(text.replace("−", "-").replace("∞", "inf"))


def facts(scope):
    names, values = (scope.locator(tag).all_text_contents() for tag in ("dt", "dd"))
    return dict(zip(names, values, strict=True))


def alternatives(page):
    """The tooltip's rows, each a token as it is quoted there, and its logprob."""
    cells = page.get_by_role("tooltip").locator("td").all_text_contents()
    return list(zip(cells[::3], map(number, cells[1::3]), strict=True))
