"""The inspector, as its user sees it."""

from playwright.sync_api import expect


def visit(page, gateway, tab="Complete", **fields):
    page.goto(gateway.url)
    expect(page.locator("#replicas li").first).to_be_visible()
    switch_to(page, tab, **fields)


def switch_to(page, tab, **fields):
    page.get_by_role("tab", name=tab).click()
    for name, value in fields.items():
        page.locator(f"[name={name}]").fill(str(value))


def visit_with_key(page, gateway, key):
    page.goto(gateway.url)
    give_key(page, key)
    expect(page.locator("#replicas li").first).to_be_visible()


def give_key(page, key):
    page.get_by_label("Key", exact=True).fill(key)
    page.keyboard.press("Enter")


def start(page):
    page.get_by_role("button", name="Run").click()


def run(page):
    start(page)
    finished(page)


def finished(page):
    expect(page.locator("#result[aria-busy=false] dd, #error:visible").first).to_be_visible()


def tokens(scope):
    return scope.locator(".token")


def messages(page):
    """The chat's messages, each a role and a text."""
    roles, texts = (
        page.get_by_label(name, exact=True).evaluate_all("all => all.map(each => each.value)")
        for name in ("Role", "Message")
    )
    return list(zip(roles, texts, strict=True))


def number(text):
    return float(text.replace("−", "-").replace("∞", "inf"))


def facts(scope):
    names, values = (scope.locator(tag).all_text_contents() for tag in ("dt", "dd"))
    return dict(zip(names, values, strict=True))


def alternatives(page):
    """The tooltip's rows, each a token as it is quoted there, and its logprob."""
    cells = page.get_by_role("tooltip").locator("td").all_text_contents()
    return list(zip(cells[::3], map(number, cells[1::3]), strict=True))
