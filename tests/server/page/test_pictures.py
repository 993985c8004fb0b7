import pytest
from playwright.sync_api import expect

from saguaro.config import Settings
from tests.server.conftest import serving
from tests.vision.models import file_of, picture, seeing

PNG = file_of(picture(0))
GIVE = """([kind, bytes, name, type]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], name, { type }));
  const [Event, key] = kind === "drop" ? [DragEvent, "dataTransfer"] : [ClipboardEvent, "clipboardData"];
  document.getElementById("message").dispatchEvent(new Event(kind, { [key]: data, bubbles: true }));
}"""


@pytest.fixture(scope="module")
def sighted(tmp_path_factory):
    folder = seeing("qwen3-vl").save(tmp_path_factory.mktemp("seeing"))
    with serving(Settings(folder, mode="ar"), {"sampling": {"max_tokens": 4, "min_tokens": 4}}) as served:
        yield served


def test_pictures_come_by_button_paste_and_drop_and_are_kept(tab, sighted):
    page = tab.page
    page.goto(sighted.url)
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Picture").click()
    chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": PNG})
    page.evaluate(GIVE, ["paste", list(PNG), "b.png", "image/png"])
    page.evaluate(GIVE, ["drop", list(PNG), "c.png", "image/png"])
    expect(page.locator("#attached img")).to_have_count(3)
    page.evaluate(GIVE, ["drop", [1], "<b>.pdf", "application/pdf"])
    expect(page.locator("#picture-problem")).to_contain_text("<b>.pdf was not added")
    page.get_by_label("Remove b.png").click()
    page.locator("#message").fill("Why?")
    with page.expect_response("**/v1/chat/completions") as answered:
        page.locator("#message").press("Enter")
    [message] = answered.value.request.post_data_json["messages"]
    assert answered.value.ok and [part["type"] for part in message["content"]] == ["image_url", "image_url", "text"]
    page.reload()
    expect(page.locator(".turn .pictures img")).to_have_count(2)
    expect(page.locator("#attached")).to_be_hidden()
