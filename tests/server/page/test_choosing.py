from playwright.sync_api import expect


def test_the_chosen_model_answers_and_outlives_a_reload(tab, served, says):
    says("Hello.")
    cards = [("<b>first</b>", ["completion"]), ("vectors", ["embedding"]), ("tiny", ["completion"])]
    listed = {"data": [{"id": name, "capabilities": able} for name, able in cards]}
    page = tab.page
    page.route("**/v1/models", lambda route: route.fulfill(json=listed))
    page.goto(served.url)
    expect(page.locator("#models option")).to_have_text(["<b>first</b>", "tiny"])
    page.get_by_label("Model").select_option("tiny")
    page.reload()
    expect(page.get_by_label("Model")).to_have_value("tiny")
    page.locator("#message").fill("Hi")
    with page.expect_request("**/v1/chat/completions") as sent:
        page.keyboard.press("Enter")
    assert sent.value.post_data_json["model"] == "tiny"
    expect(page.locator(".assistant")).to_have_text("Hello.")
