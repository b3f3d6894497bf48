import base64
import json
import os
import re
import subprocess
import sys
import time

import pytest
from playwright.sync_api import expect

from tests.support.browser import CHAT, KEY, document, held, pick, send, with_spot
from tests.support.requests import content, eventually, noise, saved, user
from tests.support.script import scripted
from tests.support.stack import served
from tests.support.thinking import TEMPLATES, thinker
from tests.support.videos import film, scenes


def copied(page, opening):
    """The clipboard's text, which is written some time after the click."""

    def read():
        text = page.evaluate("navigator.clipboard.readText()")
        return text.startswith(opening) and text

    return eventually(read)


def test_the_page_is_open_and_confined_to_its_own_files(client):
    anonymous = {"Authorization": ""}
    policy = client.http.get("/", headers=anonymous).headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    assert client.http.get("/playground/__init__.py", headers=anonymous).status_code == 404
    assert client.http.post("/playground/previews", headers=anonymous, json={}).status_code == 401


def test_a_chat_shows_its_answers_tiles_and_time(page, client):
    pick(page, "before.png", saved(image := noise(96, 64, 2)))
    request, first = send(page, "What is it?")
    expected = content(client.chat(*request["messages"], ignore_eos=False))
    assert first.locator(".answer").text_content().strip() == expected.strip()
    expect(first.locator(".tile.encoded")).to_have_count(6)
    expect(first.get_by_label("Where the time went")).to_contain_text("encode")

    pick(page, "after.png", saved(with_spot(image)))
    request, second = send(page, "And now?")
    assert [message["role"] for message in request["messages"]] == ["user", "assistant", "user"]
    expect(second.locator("figure", has_text="after.png").locator(".tile.reused")).to_have_count(5)
    expect(second.get_by_alt_text("after.png")).to_be_visible()
    expect(second).to_contain_text("2 of 14 tiles encoded")
    whole, tile = second.locator("img[alt='after.png'], .tile.encoded").evaluate_all(  # between two scrolls
        """(parts) => parts.map((part) => {
            const { x, y, width, height } = part.getBoundingClientRect();
            return { x, y, width, height };
        })"""
    )
    assert tile == pytest.approx(whole | {"width": whole["width"] / 3, "height": whole["height"] / 2}, abs=3)

    page.get_by_role("button", name="New chat").click()
    assert send(page, "Hello")[0]["messages"] == [user("Hello")]


def test_reasoning_is_collapsed_and_sent_back_with_later_turns(browser, tmp_path):
    thought = "<b>Blue</b>, I think.\nOr green?"
    with (
        served(thinker(tmp_path), chat_template=TEMPLATES["xml"]) as client,
        scripted(client, f"{thought}\n</think>\n\nIt is blue."),
        browser.new_page() as page,
    ):
        page.goto(client.url)
        expect(page.locator("#model")).not_to_be_empty()
        _, turn = send(page, "What colour?")
        expect(turn.locator(".answer")).to_have_text("It is blue.")
        expect(turn).to_contain_text("46 out, 33 thinking")
        expect(turn.get_by_text("Or green?")).to_be_hidden()
        turn.get_by_text("Thinking", exact=True).click()
        assert turn.locator(".thought p").inner_text() == thought
        request, _ = send(page, "Sure?")
    assert request["messages"][1] == {
        "role": "assistant",
        "content": "It is blue.",
        "reasoning": thought,
    }


def test_files_are_dropped_pasted_and_removed_on_a_phones_screen(page):
    page.set_viewport_size({"width": 340, "height": 640})
    page.evaluate(
        """(data) => {
            const holding = (name) => {
                const transfer = new DataTransfer();
                const bytes = Uint8Array.from(atob(data), (letter) => letter.charCodeAt());
                transfer.items.add(new File([bytes], name, { type: "image/png" }));
                return transfer;
            };
            document.dispatchEvent(new DragEvent("drop", { dataTransfer: holding("long".repeat(40)) }));
            document.dispatchEvent(new ClipboardEvent("paste", { clipboardData: holding("pasted") }));
            document.dispatchEvent(new ClipboardEvent("paste", { clipboardData: holding("mistake") }));
        }""",
        base64.b64encode(saved(noise(400, 20))).decode(),
    )
    page.get_by_role("button", name="Remove mistake").press("Enter")
    pick(page, "paper.pdf", document(2), "application/pdf")
    _, turn = send(page, "word" * 40)
    names = ["long" * 40, "pasted", "paper.pdf, page 1", "paper.pdf, page 2"]
    expect(turn.locator("figure .name")).to_have_text(names)
    assert page.evaluate("[...document.querySelectorAll('html, main')].every(e => e.scrollWidth <= 340)")


def test_escape_stops_the_answer_at_the_server(page, client, monkeypatch):
    page.get_by_label("Max tokens").fill("2000")
    page.route(
        CHAT, lambda route: route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})
    )
    engine = client.stack.decoders[0].engine
    monkeypatch.setattr(engine, "step", lambda step=engine.step: time.sleep(0.05) or step())
    page.get_by_label("Message").fill("Go on")
    page.keyboard.press("Enter")
    expect(page.locator(".answer")).not_to_be_empty()
    page.keyboard.press("Escape")
    expect(page.get_by_role("article")).to_contain_text("Stopped.")
    eventually(lambda: not engine.scheduler.running)
    assert len(client.stack.sequences[-1].tokens) < 2000


def test_output_is_text_and_a_broken_stream_is_an_error(page):
    markup = "<img src=x onerror=alert(1)><b>bold</b>"
    page.route(
        CHAT,
        lambda r: r.fulfill(body=f"data: {json.dumps({'choices': [{'delta': {'content': markup}}]})}\n\n"),
    )
    _, turn = send(page, "Hi")
    expect(turn.locator(".answer")).to_have_text(markup)
    expect(turn.get_by_role("alert")).to_contain_text("broke off")


def test_a_refusal_names_the_file_and_gives_the_draft_back_without_losing_the_next(page):
    pick(page, "notes.png", b"<html></html>")
    _, turn = send(page, "What?")
    expect(turn.get_by_role("alert")).to_contain_text("notes.png: this is an HTML")
    expect(page.get_by_label("Message")).to_have_value("What?")
    page.keyboard.type("Next")
    pick(page, "next.png", saved(noise(9, 9)))
    page.get_by_role("button", name="Edit and ask again").click()
    expect(page.get_by_label("Message")).to_have_value("What?\nNext")
    page.get_by_role("button", name="Remove next.png").click()
    page.get_by_role("button", name="Remove notes.png").click()
    assert send(page, "Hello")[0]["messages"] == [user("Hello")]


def test_a_copied_request_runs_and_holds_no_key(page, client):
    pick(page, "large.bmp", saved(noise(300, 300), "BMP"))  # longer than one argument may be
    _, turn = send(page, 'It\'s "$HOME" `id` \\n é 😀\nJSON\nnull')
    expected = client.stack.sequences[-1].tokens
    for language, opening, program in [("curl", "curl", ["sh"]), ("Python", "import", [sys.executable])]:
        turn.get_by_role("button", name=f"Copy as {language}").click()
        code, before = copied(page, opening), len(client.stack.sequences)
        environment = os.environ | {"CHIASM_API_KEY": KEY, "no_proxy": "*"}
        subprocess.run(program, input=code.encode(), env=environment, check=True, capture_output=True)
        assert KEY not in code
        assert client.stack.sequences[before].tokens == expected


def test_a_double_click_on_send_asks_once_and_says_what_is_happening(page):
    pick(page, "a.png", saved(noise(40, 30)))
    page.get_by_label("Message").fill("What?")
    with held(page):
        page.get_by_role("button", name="Send").dblclick(delay=100)
        expect(page.get_by_role("article")).to_contain_text("encoding those that are new")
    expect(page.get_by_role("article")).to_contain_text("tiles encoded")
    expect(page.locator(".status")).to_have_count(0)


def test_what_is_typed_after_a_wrong_key_goes_to_the_keys_field(page):
    message, key = page.get_by_label("Message"), page.get_by_label("API key")
    key.fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("refused this API key")
    expect(key).to_be_focused()
    message.click()  # the user asks in spite of the refusal
    expect(key).to_be_focused()
    _, turn = send(page, "What is it?")
    expect(turn.get_by_role("alert")).to_contain_text("Check it in Settings")
    page.keyboard.type(f"{KEY}\n")
    expect(message).to_be_focused()
    expect(key).to_have_value(KEY)
    expect(message).to_have_value("What is it?")
    expect(page.get_by_role("article")).to_have_count(1)


def test_a_question_stopped_before_its_first_token_is_not_joined_to_the_next(page):
    page.route(CHAT, lambda _: None, times=1)
    with page.expect_request(CHAT):
        page.get_by_label("Message").press_sequentially("First\n")
    page.keyboard.type("Sec")
    page.get_by_role("button", name="Stop", exact=True).click()
    expect(page.get_by_role("article")).to_contain_text("Stopped before the answer began")
    with page.expect_request(CHAT) as sent:
        page.keyboard.type("ond\n")
    assert sent.value.post_data_json["messages"] == [user("Second")]
    page.get_by_role("button", name="Edit and ask again").click()
    expect(page.get_by_label("Message")).to_have_value("First")


def test_with_several_models_the_menu_chooses_which_one_answers(page, client, tiny_model):
    expect(page.get_by_label("Model", exact=True)).to_be_hidden()
    entries = [{"model": str(tiny_model), "served_model_name": name} for name in ("first", "<b>second")]
    page.goto(client.stack.gateway(wait=False, models=entries, api_key=[]).url)
    menu = page.get_by_label("Model", exact=True)
    expect(menu.locator("option")).to_have_text(["first", "<b>second"])
    menu.select_option("<b>second")
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Max tokens").fill("2")
    request, turn = send(page, "Hi")
    assert request["model"] == "<b>second"
    expect(turn).to_contain_text("tokens in")


def test_the_chat_goes_on_after_the_server_has_changed_its_model(page, client):
    send(page, "Hi")
    other = client.stack.gateway(served_model_name=["successor"])
    page.route(CHAT, lambda r: r.fulfill(response=r.fetch(url=f"{other.url}/v1/chat/completions")))
    _, turn = send(page, "Again")
    expect(turn).to_contain_text("tokens in")
    expect(page.locator("#model")).to_have_text("successor")


def test_errors_name_the_pages_controls_and_not_api_fields(page):
    pick(page, "a.png", saved(noise(40, 30)))
    alert = send(page, "word " * 2000)[1].get_by_role("alert")
    expect(alert).to_have_text(
        re.compile(
            r"^This chat is too long for the model: it has \d+ tokens, and the model takes \d+\. "
            r"Lower Detail in Settings, remove a file, or start a New chat\.$"
        )
    )
    page.get_by_role("button", name="Remove a.png").click()
    pick(page, "clip.png", b"\0\0\0\x18ftypisom")
    alert = send(page, "What?")[1].get_by_role("alert")
    expect(alert).to_contain_text("clip.png: this is a video, not an image.")
    expect(alert).not_to_contain_text("`")
    page.get_by_role("button", name="Remove clip.png").click()
    page.get_by_label("Video frames").fill("5")
    pick(page, "clip.mp4", film(scenes(5), 1), "video/mp4")
    expect(send(page, "What?")[1].get_by_role("alert")).to_have_text(
        "clip.mp4: this makes 5 frames, and the limit is 4 (the server's --max-video-frames). "
        "Lower Video frames in Settings."
    )
