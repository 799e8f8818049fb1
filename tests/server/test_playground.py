"""The playground in real Chromium, on a tiny vision model behind a key and a root path."""

import base64
import json
import math
import re
import shutil
from pathlib import Path

import pytest
import requests
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.support import serving
from tests.support.tiny import greedy, load, prompt_scores, run

GLM, KEY = Path(__file__).parents[1] / "data" / "glm4v-tiny", "clé"
MARKUP = '<img src=x onerror="alert(1)"><b>a</b> &amp;'
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def server():
    with serving.serve(GLM, "--api-key", KEY, "--root-path", "/llm", *serving.PROCESSORS) as running:
        yield running


@pytest.fixture(scope="module")
def glm():
    with load(GLM) as llm:
        yield llm


@pytest.fixture(scope="module")
def tab():
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS).new_page()


@pytest.fixture
def page(tab, server):
    """Whatever the test did, no script failed, the policy blocked nothing, and only the server was asked."""
    problems = []
    listeners = {
        "pageerror": lambda error: problems.append(error),
        "console": lambda line: "Failed to load resource" in line.text or problems.append(line.text),
        "request": lambda request: request.url.startswith((f"{server.url}/llm", "data:")) or problems.append(request),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.goto(server.url + "/llm")
    if not tab.get_by_label("API key").input_value():
        tab.get_by_label("API key").fill(KEY)
    expect(tab.locator("#state")).to_have_text("Live")
    tab.get_by_label("Temperature").fill("0")
    tab.get_by_label("Max tokens").fill("6")
    yield tab
    tab.unroute_all()
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not problems


def adding(page, **fields):
    """The page's requests reach the server with these fields too."""
    page.route("**/completions", lambda route: route.continue_(post_data=route.request.post_data_json | fields))


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def ask(page, text):
    replies = page.locator("footer").count()
    send(page, text)
    expect(page.locator("footer")).to_have_count(replies + 1)
    return page.locator(".answer").last.text_content()


def offline(glm, messages):
    return glm.chat(messages, greedy(6, ignore_eos=False), use_tqdm=False)[0].outputs[0].text


def test_the_pages_are_open_with_or_without_the_prefix_and_the_api_is_not(server):
    for prefix in ("", "/llm"):
        for path in ("/", "/playground/main.js", "/static/swagger-ui.css"):
            assert requests.get(server.url + prefix + path).ok
        assert requests.get(server.url + prefix + "/metrics?playground").status_code == 401
        assert requests.get(server.url + prefix + "/playground/index.html").status_code == 404
    policy = requests.get(server.url).headers["Content-Security-Policy"]
    assert set(re.findall(r" ('.*?'|\S+:|\*)", policy)) == {"'none'", "'self'", "'script'", "data:"}


def test_a_key_is_asked_for_and_kept(page):
    page.evaluate("sessionStorage.clear()")
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("needs an API key")
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.insert_text("wrong")
    expect(page.get_by_role("alert")).to_contain_text("refused")
    page.get_by_label("API key").fill(KEY)
    expect(page.get_by_role("alert")).to_be_hidden()
    page.reload()
    expect(page.get_by_label("Model")).to_have_value(str(GLM))


def test_a_conversation_equals_the_offline_engine_and_survives_a_refusal(page, glm):
    page.get_by_label("System prompt").fill("Be brief")
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hello"}]
    first = ask(page, "Hello")
    assert first == offline(glm, messages)

    page.get_by_label("Top-p").fill("7")
    send(page, "Again")
    expect(page.get_by_role("alert")).to_contain_text("top_p")
    expect(page.get_by_label("Message")).to_have_value("Again")
    page.get_by_label("Top-p").fill("")
    turns = [{"role": "assistant", "content": first}, {"role": "user", "content": "Again"}]
    assert ask(page, "Again") == offline(glm, messages + turns)
    expect(page.get_by_role("alert")).to_be_hidden()

    page.get_by_role("button", name="New chat").click()
    assert ask(page, "Hello") == first
    expect(page.locator("article")).to_have_count(2)


def test_images_are_dropped_pasted_and_picked(page, glm):
    give = """([kind, data, type]) => {
        const files = new DataTransfer();
        files.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], kind, { type }));
        const options = { dataTransfer: files, clipboardData: files, bubbles: true, cancelable: true };
        const event = new (kind == "drop" ? DragEvent : ClipboardEvent)(kind, options);
        document.querySelector("textarea").dispatchEvent(event);
    }"""
    data = base64.b64encode((GLM / "case.png").read_bytes()).decode()
    page.evaluate(give, ["drop", data, "text/plain"])
    expect(page.get_by_role("alert")).to_contain_text("cannot be read as an image")
    for kind in ("paste", "drop"):
        page.evaluate(give, [kind, data, "image/png"])
    page.locator("input[type=file]").set_input_files(GLM / "case.png")
    for name in ("paste", "case.png"):
        page.get_by_role("button", name=f"Remove {name}").click()

    content = [{"type": "image_pil", "image_pil": Image.open(GLM / "case.png")}, {"type": "text", "text": "What?"}]
    assert ask(page, "What?") == offline(glm, [{"role": "user", "content": content}])
    assert page.get_by_alt_text("drop").evaluate("image => image.naturalWidth") > 0
    page.get_by_role("button", name="Probabilities").click()
    expect(page.locator(".prompt")).to_contain_text(re.compile(r"\[image, \d+ positions\].*What\?", re.DOTALL))


def test_markup_stays_text_and_a_failure_midway_is_shown(page):
    adding(page, logits_processors=[{"name": "say", "args": [MARKUP]}], max_tokens=99)
    assert ask(page, MARKUP).strip() == MARKUP
    expect(page.get_by_role("alert")).to_contain_text("IndexError")
    page.unroute_all()
    page.get_by_role("button", name="Probabilities").click()
    for place in (".user", ".prompt", ".output"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    expect(page.locator("main img, main b")).to_have_count(0)


def test_reasoning_is_folded(page):
    deltas = [{"reasoning": "Let me "}, {"reasoning": MARKUP}, {"content": "Four"}]
    body = "".join(f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n" for delta in deltas)
    page.route("**/completions", lambda route: route.fulfill(body=body))
    assert ask(page, "Two and two?") == "Four"
    expect(page.get_by_role("alert")).to_contain_text("closed before the reply ended")
    expect(page.get_by_text("Let me " + MARKUP)).to_be_hidden()
    page.get_by_text("Reasoning").press("Enter")
    expect(page.get_by_text("Let me " + MARKUP)).to_be_visible()


def test_the_figures_are_live_and_stop_ends_the_work(page, server):
    adding(page, logits_processors=[{"name": "slow", "args": [0.3]}], max_tokens=200, ignore_eos=True)
    send(page, "Hello")
    expect(page.locator("#requests")).to_have_text("1 / 0")
    expect(page.locator("#cache")).not_to_have_text("0.0%")
    expect(page.locator("#output-rate")).not_to_have_text("0")
    expect(page.locator(".answer")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("footer")).to_contain_text("stopped")
    expect(page.locator("#requests")).to_have_text("0 / 0")
    expect(page.locator("#cache")).to_have_text("0.0%")
    expect(page.get_by_role("alert")).to_be_hidden()
    assert 'playground HTTP/1.1" 200' not in server.log.read_text()


def test_tokens_show_their_probabilities_by_keyboard(page, glm):
    result = run(glm, "The keeper", greedy(6, ignore_eos=False, logprobs=5, prompt_logprobs=5))
    page.get_by_role("tab", name="Chat").press("ArrowRight")
    page.get_by_label("Prompt", exact=True).fill("The keeper")
    page.keyboard.press("Control+Enter")
    output = result.outputs[0]
    expect(page.locator(".output .token")).to_have_count(len(output.token_ids))

    scores = prompt_scores(result) + [
        entry[token].logprob for entry, token in zip(output.logprobs, output.token_ids, strict=True)
    ]
    levels = [f"level-{sum(math.exp(s) < p for p in (0.8, 0.4, 0.1, 0.01))}" if s else "unscored" for s in scores]
    assert page.locator(".tokens .token").evaluate_all("nodes => nodes.map((node) => node.classList[1])") == levels
    for key in ("Home", "ArrowRight"):
        page.get_by_label("Output tokens").press(key)
    shown = [float(text.strip("<%")) for text in page.locator("#alternatives span").all_text_contents()]
    expected = sorted((100 * math.exp(value.logprob) for value in output.logprobs[1].values()), reverse=True)
    assert shown == pytest.approx(expected, abs=0.051)
    page.keyboard.press("Escape")
    expect(page.locator("#alternatives")).to_be_hidden()

    page.get_by_role("button", name="Score only").click()
    expect(page.locator(".output .token")).to_have_count(0)
    expect(page.locator(".prompt .token")).to_have_count(len(result.prompt_token_ids))


def test_a_narrow_dark_screen(page):
    ground, wide = "getComputedStyle(document.body).backgroundColor", page.viewport_size
    light = page.evaluate(ground)
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 320, "height": 600})
    page.get_by_role("tab", name="Chat").click()
    ask(page, "x" * 80)
    assert page.evaluate(ground) != light
    assert page.evaluate("[document.documentElement, scroller].every((node) => node.scrollWidth <= 320)")
    expect(page.get_by_label("Seed")).to_be_hidden()
    page.get_by_role("button", name="Settings").click()
    expect(page.get_by_label("Seed")).to_be_visible()
    page.emulate_media(color_scheme="light")
    page.set_viewport_size(wide)
