"""The playground in real Chromium, on one server of tiny models behind a key and a root path."""

import base64
import hashlib
import io
import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
import requests
import torch
import transformers
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from spanwise import cogagent
from spanwise.server.playground import pages
from tests.support import adapters, encoders, prithvi_models, scenes, serving, tiny
from tests.support.tiny import greedy, load, prompt_scores, run

GLM, KEY = Path(__file__).parents[1] / "data" / "glm4v-tiny", "clé"
MARKUP = '<img src=x onerror="alert(1)"><b>a</b> &amp;'
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
ENCODERS = {
    "embedder": ("none", {}),
    "reranker": ("sequence", {"num_labels": 1}),
    "classifier": ("sequence", {"id2label": dict(enumerate(["calm", "<b>cross</b>", "glad"]))}),
    "tagger": ("token", {"id2label": dict(enumerate(["O", "B-PER", "B-LOC"]))}),
}
TEXTS = ["The keeper climbed", "太阳系 <b>and</b> the weather", "a book", "each night, 7 stairs!"]
STEP = "Action: Open it.\nGrounded Operation: CLICK(box=[[100,250,600,500]], element_info='Inbox')\n<<一般操作>>"
FRESH_SESSION = """key => {
    sessionStorage.clear();
    sessionStorage.setItem("spanwise-key", key);
    Storage.prototype.setItem = () => {};  // or the page would save its state as it is left
}"""
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def models(tmp_path_factory, folder, reference):
    """A folder of checkpoints, each under the name that it is served by."""
    root = tmp_path_factory.mktemp("playground")
    for name, (head, config) in ENCODERS.items():
        encoders.save(root / name, "modernbert", head, **config)
        tiny.save_tokenizer(root / name, tiny.byte_level_tokenizer(), chat_template=None)
    tiny.save_model(root / "base", num_hidden_layers=11)
    tiny.save_tokenizer(root / "base", tiny.sentencepiece_tokenizer(), chat_template=None)
    adapters.save_adapter(reference, root / "tuned")
    prithvi_models.tiny_prithvi(root / "backbone", "backbone")
    return root


@pytest.fixture(scope="module")
def server(models, folder):
    own = {
        "glm": {"model": GLM, "load-on-demand": False},
        "llama": {"model": folder, "enable-lora": True, "lora-modules": [f"tuned={models / 'tuned'}"]},
        "limited": {"model": folder, "logprobs-mode": "raw_logits", "max-logprobs": 3, "max-model-len": 64},
        "cogagent": {"model": GLM},
        "floods": {"model": scenes.PRITHVI},
        **{name: {"model": models / name} for name in (*ENCODERS, "base", "backbone")},
    }
    entries = [{"served-model-name": name, "load-on-demand": True, **options} for name, options in own.items()]
    (models / "config.yaml").write_text(json.dumps({"models": entries}, default=str))
    flags = ["--api-key", KEY, "--root-path", "/llm", "--kv-cache-memory-bytes", 8 << 20, *serving.PROCESSORS]
    with serving.serve("--config", models / "config.yaml", *flags) as running:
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
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        yield browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()


@pytest.fixture
def page(tab, server):
    """Whatever the test did, no script failed, the policy blocked nothing, and only the server was asked."""
    problems, allowed = [], (f"{server.url}/llm", "data:", "blob:")
    listeners = {
        "pageerror": lambda error: problems.append(error),
        "console": lambda line: "Failed to load resource" in line.text or problems.append(line.text),
        "request": lambda request: request.url.startswith(allowed) or problems.append(request),
    }
    if tab.url == "about:blank":
        tab.goto(server.url + "/llm/playground/icon.svg")
    tab.evaluate(FRESH_SESSION, KEY)
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.goto(server.url + "/llm")
    tab.get_by_label("Temperature").fill("0")
    tab.get_by_label("Max tokens").fill("6")
    yield tab
    tab.unroute_all()
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not problems


def choose(page, model, view=None):
    """Gives the views that the model is offered."""
    page.get_by_label("Model").select_option(model)
    expect(page.get_by_role("tabpanel")).to_be_visible()
    if view:
        page.get_by_role("tab", name=view).click()
    return page.get_by_role("tab").all_text_contents()


def field(page, name):
    return page.get_by_role("textbox", name=name, exact=True)


def press(page, name):
    """Presses a button, and waits for the work that it starts."""
    page.get_by_role("button", name=name, exact=True).click()
    expect(page.locator("[aria-busy=true]")).to_have_count(0)


def numbers(locator):
    return [float(re.search(r"-?[\d.]+(e-\d+)?", text or "0")[0]) for text in locator.all_text_contents()]


def copied(page, name="Copy reply"):
    page.get_by_role("button", name=name).last.click()
    expect(page.get_by_role("button", name=name).last).to_have_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def give(page, kind, files, media_type):
    """Drops or pastes files, from a dictionary of their names and bytes."""
    script = """([kind, files, type]) => {
        const given = new DataTransfer();
        for (const [name, data] of Object.entries(files))
            given.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name, { type }));
        const options = { dataTransfer: given, clipboardData: given, bubbles: true, cancelable: true };
        document.activeElement.dispatchEvent(new (kind == "drop" ? DragEvent : ClipboardEvent)(kind, options));
    }"""
    page.evaluate(script, [kind, {name: base64.b64encode(data).decode() for name, data in files.items()}, media_type])


def png(width, height):
    """Of noise, so that its size is that of its pixels."""
    pixels, file = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8), io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=0)
    return file.getvalue()


def replying(page, *deltas, ends=True):
    """The next replies are these, in place of the model's."""
    frames = [json.dumps({"choices": [{"delta": delta}]}) for delta in deltas]
    frames += [json.dumps({"choices": [{"delta": {}, "finish_reason": "stop"}]}), "[DONE]"] * ends
    page.route("**/completions", lambda route: route.fulfill(body="".join(f"data: {frame}\n\n" for frame in frames)))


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
    return copied(page)


def offline(glm, messages):
    return glm.chat(messages, greedy(6, ignore_eos=False), use_tqdm=False)[0].outputs[0].text


def test_the_pages_are_open_with_or_without_the_prefix_and_the_api_is_not(server):
    for prefix in ("", "/llm"):
        for path in ("/", "/playground/views/chat.js", "/static/swagger-ui.css"):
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
    expect(page.get_by_label("Model")).to_have_value("glm")
    holders = "key => Object.keys(sessionStorage).filter((name) => sessionStorage[name].includes(key))"
    assert page.evaluate(holders, KEY) == ["spanwise-key"]
    assert page.context.storage_state() == {"cookies": [], "origins": []}


def test_a_conversation_equals_the_offline_engine_and_survives_a_refusal(page, glm):
    page.get_by_label("System prompt").fill("Be brief")
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hello"}]
    first = ask(page, "Hello")
    assert first == offline(glm, messages)

    page.get_by_label("Top-p").fill("7")
    send(page, "Again")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("^Top-p [^_]*$"))
    expect(page.get_by_label("Message")).to_have_value("Again")
    page.get_by_label("Top-p").fill("")
    turns = [{"role": "assistant", "content": first}, {"role": "user", "content": "Again"}]
    assert ask(page, "Again") == offline(glm, messages + turns)
    expect(page.get_by_role("alert")).to_be_hidden()

    page.get_by_role("button", name="New chat").click()
    assert ask(page, "Hello") == first
    expect(page.locator("article")).to_have_count(2)


@pytest.mark.slow
def test_images_are_dropped_pasted_and_picked(page, glm):
    data = (GLM / "case.png").read_bytes()
    give(page, "drop", {"notes": data}, "text/plain")
    expect(page.get_by_role("alert")).to_contain_text("cannot be read as an image")
    for kind in ("paste", "drop"):
        give(page, kind, {kind: data}, "image/png")
    page.locator("#composer input[type=file]").set_input_files(GLM / "case.png")
    for name in ("paste", "case.png"):
        page.get_by_role("button", name=f"Remove {name}").click()

    content = [{"type": "image_pil", "image_pil": Image.open(GLM / "case.png")}, {"type": "text", "text": "What?"}]
    assert ask(page, "What?") == offline(glm, [{"role": "user", "content": content}])
    assert page.get_by_alt_text("drop").evaluate("image => image.naturalWidth") > 0
    page.get_by_role("button", name="Probabilities").click()
    expect(page.locator(".prompt")).to_contain_text(re.compile(r"\[image, \d+ positions\].*What\?", re.DOTALL))

    choose(page, "llama")
    send(page, "And now?")
    expect(page.get_by_role("alert")).to_contain_text("llama takes no images. Press New chat")


@pytest.mark.slow
def test_markup_stays_text_and_a_failure_midway_is_shown(page):
    adding(page, logits_processors=[{"name": "say", "args": [MARKUP]}], max_tokens=99)
    assert ask(page, MARKUP).strip() == MARKUP
    expect(page.get_by_role("alert")).to_contain_text("IndexError")
    page.unroute_all()
    page.get_by_role("button", name="Probabilities").click()
    for place in (".user", ".prompt", ".output"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    expect(page.locator("#chat :is(img, b)")).to_have_count(0)


@pytest.mark.slow
def test_reasoning_is_folded(page):
    replying(page, {"reasoning": "Let me "}, {"reasoning": MARKUP}, {"content": "Four"}, ends=False)
    assert ask(page, "Two and two?") == "Four"
    expect(page.get_by_role("alert")).to_contain_text("closed before the reply ended")
    expect(page.get_by_text("Let me " + MARKUP)).to_be_hidden()
    page.get_by_text("Reasoning").press("Enter")
    expect(page.get_by_text("Let me " + MARKUP)).to_be_visible()


def test_the_figures_are_live_and_stop_ends_the_work_but_a_double_click_on_send_does_not(page, server):
    adding(page, logits_processors=[{"name": "slow", "args": [0.3]}], max_tokens=200, ignore_eos=True)
    page.get_by_label("Message").fill("Hello")
    page.get_by_role("button", name="Send").dblclick(delay=20)
    expect(page.locator("#requests")).to_have_text("1 / 0")
    expect(page.locator("#cache")).not_to_have_text("0.0%")
    expect(page.locator("#rate")).not_to_have_text("0")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("footer")).to_contain_text("stopped")
    expect(page.locator("#requests")).to_have_text("0 / 0")
    expect(page.locator("#cache")).to_have_text("0.0%")
    expect(page.get_by_role("alert")).to_be_hidden()
    assert 'playground HTTP/1.1" 200' not in server.log.read_text()


@pytest.mark.slow
def test_tokens_show_their_probabilities_by_keyboard(page, glm):
    result = run(glm, "The keeper", greedy(6, ignore_eos=False, logprobs=5, prompt_logprobs=5))
    page.get_by_role("tab", name="Chat").press("ArrowRight")
    field(page, "Prompt").fill("The keeper")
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

    press(page, "Score only")
    expect(page.locator(".output .token")).to_have_count(0)
    expect(page.locator(".prompt .token")).to_have_count(len(result.prompt_token_ids))


@pytest.mark.slow
def test_a_narrow_dark_screen(page):
    ground, wide = "getComputedStyle(document.body).backgroundColor", page.viewport_size
    light = page.evaluate(ground)
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 320, "height": 600})
    ask(page, "x" * 80)
    assert page.evaluate(ground) != light
    assert page.evaluate("[document.documentElement, scroller].every((node) => node.scrollWidth <= 320)")
    page.get_by_role("tab", name="Lens").click()
    press(page, "Look inside")
    assert page.evaluate("[document.documentElement, lens].every((node) => node.scrollWidth <= 320)")
    expect(page.get_by_label("Seed")).to_be_hidden()
    page.get_by_role("button", name="Settings").click()
    expect(page.get_by_label("Seed")).to_be_visible()
    page.emulate_media(color_scheme="light")
    page.set_viewport_size(wide)


def test_the_markdown_library_is_the_one_recorded():
    vendor = Path(pages.__file__).with_name("static") / "vendor"
    library, record = (vendor / "markdown-it.esm.min.mjs").read_bytes(), (vendor / "README.md").read_text()
    assert hashlib.sha256(library).hexdigest() in record
    assert f") {library.split()[2].decode()}, unmodified" in record


def test_markdown_is_rendered_and_copied_and_nothing_in_it_runs_or_is_fetched(page, server):
    code, outside = f"if a < b:\n    print('{MARKUP}')", server.url + "/outside"
    text = (
        f"# Title\n**bold** `a<b` &lt; setup.py\n\n3. one\n4. two\n\n|k|v|\n|-|-:|\n|1|2|\n\n```python\n{code}\n```\n"
        f"[web]({outside}) [mail](mailto:a@example.com) ![cat]({outside}.png)\n\n<script>alert(1)</script>\n\n"
        "[a](javascript:alert(1)) [b](JaVa&#115;cript:alert(1)) <data:text/html,a> [c](/sleep) ![d](data:image/png,a)"
    )
    replying(page, *({"content": text[at : at + 9]} for at in range(0, len(text), 9)))
    assert ask(page, "Show me") == text
    answer = page.locator(".answer")
    assert answer.locator("h1, strong, p code, ol[start='3'] li, td").all_text_contents() == [
        *("Title", "bold", "a<b", "one", "two", "1", "2")
    ]
    expect(answer.locator("td").last).to_have_css("text-align", "right")
    expect(answer).to_contain_text("< setup.py")
    expect(answer).to_contain_text("<script>alert(1)</script>")
    links = answer.locator("a").evaluate_all("links => links.map((link) => link.href)")
    assert links == [outside, "mailto:a@example.com", outside + ".png"]
    expect(answer.locator("img, script, b")).to_have_count(0)
    page.evaluate("Object.defineProperty(window, 'isSecureContext', { value: false })")
    assert copied(page, "Copy code") == code


@pytest.mark.slow
def test_a_reload_and_the_api_reference_keep_the_chat_and_the_settings(page):
    give(page, "drop", {"noise.png": png(1200, 1200)}, "image/png")  # more than sessionStorage holds
    expect(page.get_by_alt_text("noise.png")).to_be_visible()
    page.get_by_label("System prompt").fill("Be brief")
    with page.expect_request("**/completions") as first:
        answer = ask(page, "Hello")
    page.get_by_label("Message").fill("A draft")
    expect(page.get_by_role("link", name="API reference")).to_have_attribute("target", "_blank")
    page.reload()
    expect(page.get_by_label("Message")).to_have_value("A draft")
    page.get_by_role("button", name="Probabilities").click()
    expect(page.locator(".output .token")).to_have_count(6)
    expect(page.locator(".prompt")).to_contain_text("Hello")
    with page.expect_request("**/completions") as second:
        ask(page, "Again")
    before, turns = first.value.post_data_json, [("assistant", answer), ("user", "Again")]
    added = [{"role": role, "content": content} for role, content in turns]
    assert second.value.post_data_json == before | {"messages": before["messages"] + added}

    press(page, "New chat")
    choose(page, "llama", "Complete")
    page.reload()
    expect(page.get_by_label("Model")).to_have_value("llama")
    expect(page.get_by_role("tab", selected=True)).to_have_text("Complete")
    expect(page.locator("article")).to_have_count(0)


@pytest.mark.slow
def test_a_reload_keeps_a_reply_that_was_streaming_and_the_text_of_a_chat_too_large_to_keep(page):
    adding(page, logits_processors=[{"name": "say", "args": ["word " * 50]}, "slow"], max_tokens=200)
    send(page, "Hello")
    expect(page.locator(".answer")).to_contain_text("word word")
    page.reload()
    expect(page.locator("footer")).to_contain_text("stopped")
    expect(page.get_by_role("button", name="Probabilities")).to_be_visible()
    page.evaluate("""() => {
        sessionStorage.removeItem("spanwise:/llm/:chat");
        try { for (let count = 0; ; count++) sessionStorage.setItem(count, "x".repeat(500)); } catch {}
        sessionStorage.removeItem(0);
    }""")
    page.reload()
    expect(page.locator(".answer")).to_contain_text("word word")
    expect(page.get_by_role("button", name="Probabilities")).to_be_hidden()


def test_logits_a_low_max_logprobs_and_a_full_context(page, reference, tokenizer):
    choose(page, "limited")
    ask(page, "a")
    page.get_by_role("button", name="Probabilities").click()
    page.locator(".output .token").first.hover()
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], add_generation_prompt=True)["input_ids"]
    logits = tiny.reference_logits(reference, ids)[-1].topk(3).values
    assert numbers(page.locator("#alternatives span")) == pytest.approx(logits.tolist(), abs=0.006)
    expect(page.locator("#alternatives")).not_to_contain_text("%")
    expect(page.locator("h3", has_text="Output")).to_contain_text("logits and no probabilities")

    page.get_by_label("Alternatives").fill("4")
    send(page, "b")
    expect(page.get_by_role("alert")).to_contain_text("Alternatives must be from 0 to 3")
    page.get_by_label("Alternatives").fill("")
    page.get_by_label("Max tokens").fill("")
    adding(page, ignore_eos=True)
    press(page, "New chat")
    ask(page, "b")
    expect(page.locator("footer")).to_contain_text("the context is full: press New chat")
    send(page, "c")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("^[^_]*64 tokens. Press New chat[^_]*$"))


@pytest.mark.slow
def test_probabilities_open_on_the_output_outlast_a_gap_in_the_network_and_close_by_escape(page):
    choose(page, "llama")
    ask(page, "a\n" * 150)
    page.context.set_offline(True)
    page.get_by_role("button", name="Probabilities").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.locator("#state")).to_have_text("Out of reach")
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.locator(".prompt")).to_contain_text("[assistant]")
    expect(page.locator(".output")).to_be_in_viewport(ratio=1)

    page.get_by_label("Message").focus()
    page.locator(".output .token").last.hover()
    expect(page.locator("#alternatives")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator("#alternatives")).to_be_hidden()


@pytest.mark.slow
def test_complete_keeps_characters_whole_says_why_it_ended_and_drops_an_old_result(page):
    choose(page, "glm", "Complete")
    field(page, "Prompt").fill("東京は")
    # So that the prompt begins within a character.
    adding(page, add_special_tokens=False, logits_processors=[{"name": "say", "args": ["one two three four"]}])
    press(page, "Continue")
    assert page.locator(".prompt").text_content() == "東京は"
    expect(page.locator(".ending")).to_contain_text("the limit of 6 tokens")
    page.get_by_label("Stop strings").fill("ne")
    press(page, "Continue")
    expect(page.locator(".ending")).to_contain_text('the stop string "ne"')
    adding(page, allowed_token_ids=[273])
    press(page, "Continue")
    expect(page.locator(".ending")).to_contain_text("The model ended the text")
    page.get_by_label("Min-p").fill("3")
    press(page, "Continue")
    expect(page.get_by_role("alert")).to_contain_text("Min-p")
    expect(page.locator("#complete .card")).to_have_count(0)


@pytest.mark.slow
def test_the_picker_chooses_an_adapter_and_a_model_with_no_template_has_no_chat(page):
    assert choose(page, "tuned") == ["Chat", "Complete", "Lens", "Steer"]
    expect(page.locator("#model option:checked")).to_have_text("tuned (adapter of llama)")
    with page.expect_request("**/completions") as request:
        tuned = ask(page, "Hello")
    assert request.value.post_data_json["model"] == "tuned"
    press(page, "New chat")
    choose(page, "llama")
    assert ask(page, "Hello") != tuned
    assert choose(page, "base") == ["Complete", "Lens", "Steer"]


def test_the_lens_and_attention_equal_transformers(page, models):
    model = transformers.AutoModelForCausalLM.from_pretrained(models / "base", attn_implementation="eager")
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(models / "base"), "a b ba " * 9
    with torch.no_grad():
        result = model(torch.tensor([tokenizer.encode(text)]), output_hidden_states=True, output_attentions=True)
        states = torch.cat([*map(model.model.norm, result.hidden_states[:-1]), result.hidden_states[-1]])
        chances = model.lm_head(states).softmax(-1)[:, -32:]
    choose(page, "base", "Lens")
    field(page, "Text").fill(text)
    press(page, "Look inside")
    *middle, last = page.locator(".lens thead th").all_text_contents()[1:]
    layers = [*map(int, middle), 11]
    assert (last, len(set(layers))) == ("Output", 8)
    plain = {259: "␣", 260: "a", 261: "b", 262: "␣a", 263: "␣b"} | {3 + code: chr(code) for code in range(33, 127)}
    best = chances[layers].argmax(-1).T.flatten().tolist()
    shown = zip(best, page.locator(".lens td").all_text_contents(), strict=True)
    pairs = [(plain[token], cell) for token, cell in shown if token in plain]
    assert len(pairs) > 30
    assert all(expected == cell for expected, cell in pairs)
    for keys, cell in [(["End"], chances[11, -1]), (["ArrowUp", "ArrowLeft"], chances[layers[-2], -2])]:
        for key in keys:
            page.get_by_label("Logit lens").press(key)
        assert numbers(page.locator("#alternatives span")) == pytest.approx(
            (100 * cell.topk(5).values).tolist(), abs=0.06
        )

    page.get_by_role("slider", name="Layer").fill("3")
    expect(page.locator("[aria-busy=true]")).to_have_count(0)
    for head, weights in [("", result.attentions[3][0].mean(0)), ("4", result.attentions[3][0, 4])]:
        page.get_by_label("Head").select_option(head)
        expected = torch.cat([weights[-32:, :-32].sum(1, keepdim=True), weights[-32:, -32:]], 1)
        assert numbers(page.locator(".attention td")) == pytest.approx(100 * expected.flatten().numpy(), abs=0.51)


@pytest.mark.slow
def test_the_slider_steers_as_a_hook_in_transformers_does(page, reference, tokenizer):
    def mean_state(texts):
        results = (reference(torch.tensor([tokenizer.encode(text)]), output_hidden_states=True) for text in texts)
        return sum(result.hidden_states[1][0, 1:].mean(0) for result in results) / len(texts)

    def answer(scale):
        def steer(_, inputs):
            return inputs[0] + scale * (mean - other), *inputs[1:]

        with reference.model.layers[1].register_forward_pre_hook(steer):
            return tokenizer.decode(tiny.reference_greedy(reference, ids, 6, lambda _, logits: logits + only_letters))

    mean, other = mean_state(TEXTS[:2]), mean_state(TEXTS[2:])
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)["input_ids"]
    letters = tokenizer.convert_tokens_to_ids(list("abcdefghijklmnopqrstuvwxyz"))  # which Markdown leaves alone
    only_letters = torch.full([tiny.VOCABULARY], -math.inf).index_fill(0, torch.tensor(letters), 0)
    choose(page, "llama", "Steer")
    adding(page, allowed_token_ids=letters)
    for name, texts in {"Prompt": ["Hi"], "Towards": TEXTS[:2], "Away from": TEXTS[2:]}.items():
        field(page, name).fill("\n".join(texts))
    for scale in (-2, 3):
        page.get_by_role("slider", name="Strength").fill(str(scale))
        expect(page.locator(".steered")).to_have_text(answer(scale) + "…")
        expect(page.locator(".plain")).to_have_text(answer(0) + "…")
    assert len({answer(scale) for scale in (-2, 0, 3)}) == 3


def test_similarity_and_reranking(page, models):
    assert choose(page, "embedder") == ["Similarity", "Rerank"]
    expect(page.get_by_label("Temperature")).to_be_hidden()
    field(page, "Texts").fill("\n\n".join(TEXTS))
    press(page, "Compare")
    with load(models / "embedder") as llm:
        vectors = np.array([result.outputs.embedding for result in llm.embed(TEXTS, use_tqdm=False)])
    assert numbers(page.locator(".cosines td")) == pytest.approx((vectors @ vectors.T).flatten(), abs=0.0051)
    field(page, "Texts").fill("a\n" + "z" * 400)
    press(page, "Compare")
    expect(page.get_by_role("alert")).to_contain_text("Text 2 does not fit the model's context of 320 tokens")

    assert choose(page, "reranker") == ["Rerank", "Labels"]
    field(page, "Query").fill("Who?")
    field(page, "Documents").fill("\n".join(TEXTS))
    press(page, "Rank")
    with load(models / "reranker") as llm:
        scores = [result.outputs.score for result in llm.score("Who?", TEXTS, use_tqdm=False)]
    assert page.locator(".ranking .text").all_text_contents() == [TEXTS[at] for at in np.argsort(scores)[::-1]]
    assert numbers(page.locator(".ranking .value")) == pytest.approx(sorted(scores, reverse=True), abs=0.00051)


def test_labels_and_entities(page, models):
    assert choose(page, "classifier") == ["Labels"]
    field(page, "Texts").fill("\n".join(TEXTS))
    press(page, "Classify")
    results = transformers.pipeline("text-classification", models / "classifier")(TEXTS, top_k=None)
    assert page.locator(".labels li:first-child .text").all_text_contents() == [row[0]["label"] for row in results]
    scores = [100 * label["score"] for row in results for label in row]
    assert numbers(page.locator(".labels .value")) == pytest.approx(scores, abs=0.06)

    assert choose(page, "tagger") == ["Entities"]
    field(page, "Text").fill(text := "😀 The keeper <b>climbed</b> the stairs each night")
    page.get_by_role("combobox", name="Label").select_option("simple")
    press(page, "Find")
    entities = transformers.pipeline("ner", models / "tagger", aggregation_strategy="simple")(text)
    words = [[text[entity["start"] : entity["end"]], entity["entity_group"]] for entity in entities if entity["start"]]
    marks = page.locator("mark").evaluate_all("marks => marks.map((mark) => [mark.textContent, mark.dataset.kind])")
    assert len(words) > 2
    assert [mark for mark in marks if mark[0] != "😀"] == words
    assert page.locator(".marked").text_content() == text


def assert_box_is_drawn(page):
    picture, box = (page.locator(f".boxed {part}:visible").bounding_box() for part in ("img", ".box"))
    left, top = box["x"] - picture["x"], box["y"] - picture["y"]
    expected = cogagent.parse_reply(STEP).operation.box.scaled((picture["width"], picture["height"]))
    assert (left, top, left + box["width"], top + box["height"]) == pytest.approx(expected, abs=1)
    expect(page.locator(".box:visible")).to_have_text("CLICK")


def test_cogagent_is_asked_in_its_own_format_and_its_boxes_are_drawn(page):
    assert choose(page, "cogagent")[:2] == ["Screen", "Chat"]
    assert page.get_by_label("Format").locator("option").all_text_contents() == list(cogagent.FORMATS)
    replying(page, {"content": STEP})
    field(page, "Task").fill("Read the mail")
    page.get_by_label("Platform").select_option("Windows")
    for history in ([], [cogagent.parse_reply(STEP)]):
        with page.expect_request("**/completions") as request:
            give(page, "paste", {"screen.png": png(300, 100)}, "image/png")
        _, part = request.value.post_data_json["messages"][0]["content"]
        assert part["text"] == cogagent.write_prompt("Read the mail", history, "WIN")
        expect(page.locator(".box")).to_be_visible()
        assert_box_is_drawn(page)
    page.unroute_all()
    press(page, "Forget 1 earlier step")
    press(page, "Ask for the step")
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.locator("#screen h3")).to_contain_text("Step 1")

    page.get_by_role("tab", name="Chat").click()
    replying(page, {"content": STEP})
    give(page, "drop", {"screen.png": png(20, 900)}, "image/png")
    expect(page.get_by_role("button", name="Remove screen.png")).to_be_visible()
    ask(page, "Where?")
    assert_box_is_drawn(page)


def downloaded(page, name):
    with page.expect_download() as download:
        page.get_by_role("link", name=name).click()
    return download.value


@pytest.mark.slow
def test_a_dropped_scene_gives_its_mask(page, tmp_path):
    values, gaps = 2 * scenes.reflectances(300, 420), np.zeros((300, 420), bool)
    scene = scenes.write_scene(tmp_path / "river.tif", values, gaps, nodata=0)
    assert choose(page, "floods") == ["Scene"]
    give(page, "drop", {"notes.tif": b"no scene"}, "image/tiff")
    expect(page.get_by_role("alert")).to_contain_text("notes.tif")
    give(page, "drop", {"river.tif": scene.read_bytes()}, "image/tiff")
    download = downloaded(page, "Download the mask")
    assert download.suggested_filename == "river-mask.tif"
    with rasterio.open(download.path()) as file:
        mask = file.read(1)
    chances = scenes.expected_chances(values, gaps, tile=512)
    is_clear = abs(chances[1] - 0.5) > 0.01
    assert np.array_equal(mask[is_clear], chances.argmax(0)[is_clear])
    assert 0 < mask.sum() < mask.size
    expect(page.locator(".classes li", has_text=f"{mask.sum():,} pixels")).to_contain_text("water")
    assert page.locator(".mask img").evaluate("image => image.naturalWidth / image.naturalHeight") == 420 / 300

    page.get_by_label("Polygons").check()
    bands = {
        f"{name}.tif": scenes.write_scene(tmp_path / f"{name}.tif", band[None], gaps, [0], 1, nodata=0).read_bytes()
        for name, band in zip(["B02", "B03", "B04", "B8A", "B11", "B12"], values, strict=True)
    }
    give(page, "drop", dict(sorted(bands.items())), "image/tiff")
    assert json.loads(downloaded(page, "Download the polygons").path().read_text())["features"]
    with rasterio.open(downloaded(page, "Download the mask").path()) as file:
        assert np.array_equal(file.read(1), mask)

    assert choose(page, "backbone") == ["Scene"]
    expect(page.get_by_text("This model draws no mask")).to_be_visible()
    expect(page.locator("#scene :is(form, .card):visible")).to_have_count(0)
