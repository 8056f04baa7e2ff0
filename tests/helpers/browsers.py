"""Headless browsers for the viewer's tests. Playwright drives stock Firefox over WebDriver BiDi."""

import re
import shutil
from pathlib import Path

import pytest
lazy from playwright import sync_api

from evalkit.reports.html import write_html

EVERY_BROWSER = pytest.mark.parametrize("browser_name", ["chromium", "firefox"])

# Playwright's own preferences disable updates, Safe Browsing and the connectivity check.
_FIREFOX_PREFERENCES = {
    "app.normandy.enabled": False,
    "browser.region.network.url": "",
    "browser.region.update.enabled": False,
    "browser.topsites.contile.enabled": False,
    "dom.push.connection.enabled": False,
    "extensions.blocklist.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "network.captive-portal-service.enabled": False,
    "network.dns.disablePrefetch": True,
    "network.dns.disabled": True,  # Any other background request fails. Tests use IP addresses.
    "network.prefetch-next": False,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "toolkit.telemetry.server": "",
    "toolkit.telemetry.unified": False,
}


def launch_browser(playwright, name):
    if name == "chromium":
        return playwright.chromium.launch(executable_path=_find_program("chromium"))
    return playwright.firefox.launch(
        channel="moz-firefox",
        executable_path=_find_program("firefox-esr"),
        firefox_user_prefs=_FIREFOX_PREFERENCES,
    )


def _find_program(name):
    return shutil.which(name) or pytest.fail(f"Install the browser as `{name}` on PATH.")


def expect(actual):
    return sync_api.expect(actual)


def click_button(page, name):
    page.get_by_role("button", name=re.compile(name)).click()


def write_report_page(run, **options):
    with Path("report.html").open("w", encoding="utf-8") as stream:
        write_html(run, stream, **options)
    return Path("report.html").absolute().as_uri() + "#"
