"""The live page, in headless Chromium."""

import os

import pytest

import kvferry
from support import LOOPBACK, MIB, eventually, noise, program

webdriver = pytest.importorskip("selenium.webdriver")

MARKUP = "<img src=x onerror=document.title=1>"
TOKEN = "the-right-token-0123456789"


@pytest.fixture
def browser(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    quiet = "background-networking", "component-update", "gpu", "quic", "sync"
    flags = [
        "--headless",
        "--no-first-run",
        f"--user-data-dir={tmp_path}",
        *(f"--disable-{it}" for it in quiet),
    ]
    flags += ["--no-proxy-server", f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {LOOPBACK}"]
    for flag in flags + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as browser:
        yield browser


def text(browser, name):
    return browser.find_element("id", name).text


def look_up(browser, key):
    browser.execute_script("document.getElementById('found').textContent = ''")
    browser.find_element("id", "key").send_keys(key + "\n")
    return eventually(lambda: text(browser, "found"))


def test_the_page_follows_the_store_and_says_when_it_cannot(processes, browser):
    master = processes.watched_master("--node-ttl=2s")
    browser.get(f"http://{master.pages}/")
    eventually(lambda: "No node lends" in text(browser, "nodes"))
    node, lost = processes.node(master.address), processes.node(master.address)
    with kvferry.Store(master.address) as store:
        store.put("key", noise(MIB), prefer=[node.address])
        store.exists_batch(["key", "a", "b", "c"])
        eventually(lambda: store.get("key") and text(browser, "read") != "read 0 B/s")
    lost.stop()
    eventually(lambda: f"node {lost.address} was expelled" in text(browser, "faults"))
    tiles = [text(browser, name) for name in ("serving", "used", "keys", "checks", "gets")]
    assert tiles == ["1 of 1", "1 MiB of 64 MiB", "1", "25%", "100%"]
    assert [text(browser, name) for name in ("served-title", "served")] == ["Prompt blocks served", "25%"]
    assert text(browser, "prompts") == "default not reported 4 blocks 25% 0% 75% 0% 0% 0% 0% 0%"
    with kvferry.Store(master.address) as store:
        store._client.report_prompt(MARKUP, [10, 60, 20, 10], [], 16).wait(20)
    eventually(lambda: text(browser, "served") == "60%")
    assert text(browser, "served-title") == "Prompt tokens served"
    assert text(browser, "prompts").startswith(f"default {MARKUP} 100 tokens 60% 10% 10% 0% 0% 0% 0% 20%")
    assert text(browser, "nodes").startswith(f"{node.address} serving")
    assert "L" in browser.find_element("css selector", "#throughput .first").get_attribute("d")
    assert browser.get_log("browser") == []
    loaded = browser.execute_script("return performance.getEntriesByType('resource').map(it => it.name)")
    assert {url.split("/")[2] for url in loaded} == {master.pages}
    master.stop()
    eventually(lambda: "does not answer" in text(browser, "trouble"))


def test_keys_and_host_names_stay_text_and_the_token_opens_the_keys(processes, browser, monkeypatch):
    monkeypatch.setenv("KVFERRY_TOKEN", TOKEN)
    master = processes.watched_master()
    with kvferry.Store(master.address, lend=MIB, address=LOOPBACK) as store:
        store.put(MARKUP, b"value")
        # This has the browser remember the password, as its dialog would.
        browser.get(f"http://kvferry:{TOKEN}@{master.pages}/get_all_keys")
        browser.get(f"http://{master.pages}/")
        assert look_up(browser, "") == MARKUP
        assert look_up(browser, MARKUP) == f"{MARKUP}: 5 B on {store.address}"
    assert not browser.find_elements("tag name", "img")

    # No real node can have such a name, so the page is handed one.
    shown = browser.execute_async_script(
        """
        const [markup, done] = arguments;
        fetch("status").then(it => it.json()).then(status => {
            const nodes = [{address: markup, state: markup, version: markup, used_bytes: 0, capacity_bytes: 1,
                            sent_bytes_per_second: 0, received_bytes_per_second: 0}];
            render({...status, version: markup, nodes, faults: [{text: markup, count: 1, age_seconds: 0}]});
            done([document.body.innerText, document.images.length]);
        });
        """,
        MARKUP,
    )
    assert (shown[0].count(MARKUP), shown[1]) == (6, 0)
