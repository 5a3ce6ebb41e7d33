"""The pages for users, workspaces, tokens and secrets in a browser."""

import secrets

import pytest
from playwright.sync_api import expect


@pytest.mark.slow
def test_an_admin_sets_a_team_up(browse, deployment):
    page = browse(deployment.up("--no-worker"))

    def submit(button, **fields):
        for label, value in fields.items():
            page.get_by_label(label.replace("_", " "), exact=True).fill(value)
        page.get_by_role("button", name=button, exact=True).first.click()

    def sees(text):
        expect(page.get_by_text(text)).to_be_visible()
        page.audit()

    page.goto("/account/")
    submit("Set password", New_password="quite some new words", New_password_again="quite some new words")
    sees("Set your password")
    page.goto("/users/")
    submit("Add user", Username="teammate", Password="short")
    sees("This password is too short")
    submit("Add user", Password="some other long words")
    page.goto("/workspaces/")
    submit("Add workspace", Name="lab", Members="teammate")
    sees("Added lab.")
    page.goto("/secrets/")
    page.get_by_label("For", exact=True).select_option("Workspace lab")
    submit("Store", Name="HF_TOKEN", Value="words")
    sees("Stored the workspace secret HF_TOKEN.")
    submit("Delete")
    page.click("#confirm")
    sees("No secrets yet")
    page.goto("/tokens/")
    submit("Make token", Name="laptop", User="teammate")
    first = page.locator(".copyable code").inner_text()
    page.reload()
    expect(page.locator(".copyable code")).to_have_text(first)
    submit("Rotate")
    page.click("#confirm")
    expect(page.locator(".copyable code")).not_to_have_text(first)
    assert deployment.api("GET", "/me", token=page.locator(".copyable code").inner_text())["username"] == "teammate"
    submit("Revoke")
    page.click("#confirm")
    sees("Revoked the token laptop.")
    page.goto("/workspaces/lab/")
    submit("Delete")
    page.click("#confirm")
    sees("Deleted workspace lab.")
    page.goto("/users/teammate/")
    page.audit()
    submit("Remove")
    page.click("#confirm")
    sees("Removed teammate.")
    page.goto("/settings/")
    sees("SKYWEB_STOP_GRACE")


@pytest.mark.slow
def test_the_admin_sends_a_form_only_once(page):
    posts, name = [], secrets.token_hex(4)
    page.on("request", lambda request: request.method == "POST" and posts.append(request.url))
    page.goto("/admin/users/token/add/")
    page.get_by_label("Name", exact=True).fill(name)
    click_twice = "button => (button.click(), setTimeout(() => button.click(), 15))"
    page.get_by_role("button", name="Make token").evaluate(click_twice)
    expect(page.locator(".copyable code")).to_be_visible()
    page.goto(f"/admin/users/token/?q={name}")
    page.check("#action-toggle")
    page.select_option("[name=action]", "revoke")
    page.click("[name=index]")
    page.click("#confirm")
    expect(page.get_by_text("Revoked 1 token.")).to_be_visible()
    page.go_back()
    page.reload()
    expect(page.locator("#result_list")).to_contain_text("revoked")
    assert len(posts) == 3
