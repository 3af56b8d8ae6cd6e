"""Steps in the dashboard's page."""


def click(page, name, role="link"):
    page.get_by_role(role, name=name, exact=True).first.click()


def press(page, name):
    click(page, name, "button")


def wait_for(page, status):
    page.locator(f".title [data-status={status}]").wait_for()


def open_run(page, address, run="run", **place):
    """The first address stores the token."""
    page.goto(address)
    page.locator("h1").wait_for()
    words = "".join(f"&{key}={value}" for key, value in place.items())
    page.goto(f"{address.partition('#')[0]}#run={run}{words}")
    page.locator(".tabs").wait_for()


def wait_for_a_refresh(page):
    """Two requests, since the page is drawn from the first before it sends the second."""
    for _ in range(2):
        with page.expect_response("**/api/job?*"):
            pass
