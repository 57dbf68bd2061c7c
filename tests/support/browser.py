"""Selenium helpers that load local HTML files in Debian's headless Chromium."""

import json
import os
import shutil
from pathlib import Path

from selenium import webdriver

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--mute-audio",
    "--hide-scrollbars",
    "--autoplay-policy=no-user-gesture-required",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


def open_browser():
    """Start headless Chromium with DNS resolution disabled and logging enabled."""
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert chromium, "Mark this test with pytest.mark.chromium."
    assert driver, "Mark this test with pytest.mark.chromium."
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in FLAGS:
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium's sandbox refuses to run as root.
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    # An explicit driver path bypasses Selenium Manager, which downloads and sends telemetry.
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


def load_page(browser, path, width):
    """Load `path` at `width` pixels. Return the console messages and external request URLs."""
    viewport = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 600}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", viewport)
    browser.get("about:blank")
    browser.get_log("performance")
    browser.get(page_url := Path(path).resolve().as_uri())
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    requested_urls = [
        event["params"]["request"]["url"]
        for event in events
        if event["method"] == "Network.requestWillBeSent"
    ]
    assert page_url in requested_urls
    external_urls = [
        url for url in requested_urls if url != page_url and not url.startswith("data:")
    ]
    return browser.get_log("browser"), external_urls
