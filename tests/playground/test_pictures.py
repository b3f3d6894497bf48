import pytest
from PIL import Image, ImageColor
from PIL.ExifTags import Base
from playwright.sync_api import expect

from tests.support.browser import KEY, document, pick, send, shown, with_spot
from tests.support.requests import eventually, noise, saved, user
from tests.support.script import scripted
from tests.support.videos import LOSSLESS, film


def too_large_to_inline(mp4):
    return mp4 + (2**23).to_bytes(4) + b"free" + bytes(2**23 - 8)


def test_the_answer_and_an_error_stay_in_view_beside_many_pages(page, client):
    def is_seen_on_every_screen(words):
        for width, height in [(1280, 800), (844, 390), (667, 375), (360, 640), (1280, 800)]:
            page.set_viewport_size({"width": width, "height": height})
            expect(words).to_be_in_viewport(ratio=0.9)

    page.get_by_label("Detail").select_option("low")
    page.get_by_role("button", name="Settings").click()
    pick(page, "paper.tiff", document(10, "TIFF"))
    with scripted(client, "Paper."):
        _, turn = send(page, "What is it?")
    expect(turn.get_by_alt_text("paper.tiff, page 10")).to_be_attached()
    is_seen_on_every_screen(turn.get_by_text("Paper.", exact=True))

    page.locator("main").hover()
    page.mouse.wheel(0, 2000)
    expect(turn.get_by_alt_text("paper.tiff, page 10")).to_be_in_viewport()

    pick(page, "more.tiff", document(10, "TIFF"))
    pick(page, "notes.png", b"<html>")
    _, turn = send(page, "And these?")
    expect(turn.get_by_alt_text("more.tiff, page 10")).to_be_attached()
    is_seen_on_every_screen(turn.get_by_role("alert"))


def test_a_follow_up_shows_the_tiles_as_reused_and_takes_the_new_detail(page):
    pick(page, "a.png", saved(noise(96, 64, 11)))
    _, first = send(page, "What is it?")
    expect(first.locator("figcaption")).to_have_text("a.png6 encodedoverview encoded")
    _, second = send(page, "Sure?")
    expect(second.locator("figcaption")).to_have_text("a.png6 reusedoverview reused")
    expect(second).not_to_contain_text("Detail is now")

    page.get_by_label("Detail").select_option("low")
    request, third = send(page, "And coarsely?")
    assert request["messages"][0]["content"][0]["image_url"]["detail"] == "low"
    expect(third.locator(".tile")).to_have_count(1)
    expect(third).to_contain_text("Detail is now low, for earlier pictures too.")


def test_previews_are_upright_and_over_white_even_in_dark_mode(page):
    page.emulate_media(color_scheme="dark")
    stored, exif = Image.new("RGB", (80, 40), "blue"), Image.Exif()
    stored.paste("red", (0, 0, 40, 40))
    exif[Base.Orientation] = 6  # its left is the top
    writing = Image.new("RGBA", (40, 40))
    writing.paste("black", (0, 0, 40, 20))
    pick(page, "turned.webp", saved(stored, "WEBP", exif=exif), "image/webp")
    pick(page, "writing.png", saved(writing))
    first, second = (Image.new("RGB", (30, 40), colour) for colour in ("lime", "yellow"))
    pick(page, "no suffix", saved(first, "PDF", save_all=True, append_images=[second]), "")
    _, turn = send(page, "What?")
    page.evaluate("document.styleSheets[0].insertRule('.tile { display: none }')")
    for name, colours in {
        "turned.webp": ["red", "blue"],
        "writing.png": ["black", "white"],
        "no suffix, page 1": ["lime", "lime"],
        "no suffix, page 2": ["yellow", "yellow"],
    }.items():
        seen = shown(turn.get_by_alt_text(name))
        for quarter, colour in zip([1, 3], colours, strict=True):
            pixel = seen.getpixel((seen.width // 2, quarter * seen.height // 4))
            assert pixel == pytest.approx(ImageColor.getrgb(colour), abs=30), name
        assert name != "turned.webp" or seen.height / seen.width == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize(("source", "kind"), [("Screen", "png"), ("Camera", "jpeg")])
def test_each_question_takes_the_current_frame_of_what_is_shared(page, source, kind):
    page.get_by_label("Detail").select_option("low")
    page.get_by_role("button", name=source).click()
    expect(video := page.get_by_label("What is shared")).to_be_visible()
    track = video.evaluate_handle("(video) => video.srcObject.getTracks()[0]")
    frames = []
    for question in ["One?", "Two?", ""]:
        video.evaluate("(video) => new Promise((done) => video.requestVideoFrameCallback(done))")
        request, turn = send(page, question)
        frames.append(request["messages"][-1]["content"][0]["image_url"]["url"])
    assert len(set(frames)) == 3 and frames[0].startswith(f"data:image/{kind};")
    sent = [[part["type"] for part in message["content"]] for message in request["messages"][::2]]
    assert sent == [["text"], ["image_url", "text"], ["image_url"]]
    expect(turn.locator("figure").first).to_contain_text(f"{source.lower()} at")

    page.get_by_role("button", name="Stop sharing").click()
    assert track.evaluate("(track) => track.readyState") == "ended"
    assert send(page, "Four?")[0]["messages"][-1] == user("Four?")


def test_a_video_is_shown_as_its_frames_with_those_that_were_reused(page, client):
    clip = film([Image.new("RGB", (48, 32), colour) for colour in ("#f01", "#f01", "#01f")], 1, **LOSSLESS)
    page.get_by_label("Detail").select_option("low")
    pick(page, "short.mp4", clip, "video/mp4")
    _, turn = send(page, "What happens?")
    expect(turn.locator("time")).to_have_text(["0:00.0", "0:01.0", "0:02.0"])
    expect(turn.locator(".tile")).to_have_class(["tile encoded", "tile reused", "tile encoded"])
    last = shown(turn.get_by_alt_text("short.mp4 at 0:02.0"))
    assert last.getpixel((last.width // 2, 8))[2] > 150

    page.get_by_label("Video frames").fill("2")
    pick(page, "long.TS", too_large_to_inline(clip), "text/vnd.trolltech.linguist")  # as Linux labels it
    request, turn = send(page, "And here?")
    expect(turn.locator("figcaption")).to_have_text(["long.TS2 reused", "short.mp42 reused"])
    expect(turn.locator("img")).to_have_count(4)
    [stored] = client.http.get("/v1/files").json()["data"]
    assert request["messages"][2]["content"][0]["video_url"]["file_id"] == stored["id"]
    page.get_by_role("button", name="New chat").click()
    eventually(lambda: not client.http.get("/v1/files").json()["data"])


def test_a_video_is_uploaded_again_for_a_new_key_and_after_the_server_lost_it(page, client, tmp_path):
    path = tmp_path / "long.mp4"  # `pick` would take seconds to send so many bytes to the browser
    path.write_bytes(too_large_to_inline(film([noise(48, 32)], 1)))
    page.get_by_label("API key").fill("")
    page.route("**/v1/files", lambda _: None, times=1)  # the upload with no key is still under way
    with page.expect_request("**/v1/files"):
        page.locator("#picker").set_input_files(path)
    page.get_by_label("API key").fill(KEY)
    _, turn = send(page, "What happens?")
    expect(turn).to_contain_text("tokens in")
    expect(turn.get_by_alt_text("long.mp4 at 0:00.0")).to_be_attached()

    [stored] = client.http.get("/v1/files").json()["data"]
    client.http.delete(f"/v1/files/{stored['id']}")
    _, turn = send(page, "And then?")
    expect(turn).to_contain_text("tokens in")
    turn.get_by_role("button", name="Copy as curl").click()
    expect(turn).to_contain_text("an upload of long.mp4, which is deleted when you reload")
    page.get_by_role("button", name="New chat").click()
    eventually(lambda: not client.http.get("/v1/files").json()["data"])


def test_an_upright_phone_shows_the_changed_screenshot_beside_its_answer(page, client):
    page.set_viewport_size({"width": 390, "height": 664})
    for name, image in [("old.png", noise(45, 96)), ("new.png", with_spot(noise(45, 96)))]:
        pick(page, name, saved(image))
        with scripted(client, "A list."):
            _, turn = send(page, "What is it?")
    expect(page.get_by_label("API key")).to_be_hidden()
    expect(turn.get_by_alt_text("old.png")).to_be_attached()
    expect(turn.get_by_alt_text("new.png")).to_be_in_viewport(ratio=0.9)
    expect(turn.locator(".answer")).to_be_in_viewport(ratio=0.9)


def test_a_preview_that_is_still_being_rendered_says_so(page):
    page.route("**/playground/previews", lambda _: None)
    pick(page, "paper.pdf", document(2), "application/pdf")
    _, turn = send(page, "What?")
    expect(turn.locator(".blank")).to_have_text(["Rendering the preview…"] * 2)
