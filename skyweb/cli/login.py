"""`skyweb login`, `logout` and `dashboard`."""

import hashlib
import os
import secrets
import sys
import time

import click

from skyweb.addresses import is_loopback
from skyweb.cli.options import connect, output_option, read_secret
from skyweb.cli.output import notice, print_json, strip_controls
from skyweb.client import ApiError, ClientError
from skyweb.client.connection import RETRY_FOR, Connection
from skyweb.client.login import approval_code, find_login, save_login, saved_login

APPROVAL_TIMEOUT = 600
POLL_INTERVAL = 0.5


@click.command()
@click.argument("url", required=False)
@click.option("-u", "--username", help="Sign in as this user, with a password.")
@click.option("--password-stdin", is_flag=True, help="Read the password from standard input.")
@click.option("--token", help="Save an existing token. Pass `-` to type it or pipe it in.")
@click.option("--browser", is_flag=True, help="Approve the sign-in in a browser. Needed for single sign-on.")
@click.option("--allow-http", is_flag=True, help="Allow unencrypted http to a server on another machine.")
def login(
    url: str | None, username: str | None, password_stdin: bool, token: str | None, browser: bool, allow_http: bool
) -> None:
    """Sign in to a server, and save the token.

    URL defaults to $SKYWEB_URL, or else to the last server. With no options, you are asked for a username and password.
    """
    if bool(username or password_stdin) + (token is not None) + browser > 1:
        raise click.UsageError("Choose one of --username, --token and --browser.")
    if password_stdin and not username:
        raise click.UsageError("--password-stdin needs --username.")
    url = _address(url)
    if not (allow_http or url.startswith("https:") or is_loopback(url)):
        raise ClientError(
            f"{url} is plain http, so others on the network could read your password and token."
            " Use https or an SSH tunnel, or pass --allow-http if you trust the network."
        )
    server = Connection(url, "", notice)
    if browser:
        server.call("GET", "/health")
        token = _approved_token(url)
    elif token is None:
        token = server.call("POST", "/login", _credentials(username, password_stdin))["token"]
    elif not (token := (read_secret("Token") if token == "-" else token).strip()):
        raise click.UsageError("The token is empty.")
    if not (me := _token_owner(*find_login(url, token))):
        raise ClientError(f"{url} does not accept that token: it is wrong, expired or revoked.")
    save_login(url, token)
    notice(f"Signed in to {url} as {me['username']} ({me['role']}).")
    _warn_if_overridden(url)


@click.command()
def logout() -> None:
    """Revoke the saved token, and delete it."""
    url, token = saved_login() or ("", "")
    if token:
        try:
            Connection(*find_login(url, token), notice).call("POST", "/logout")
        except ApiError as error:
            if error.status != 401:  # The token may still be valid, so keep it for another try.
                raise
        save_login(url, "")
    notice(f"Signed out of {url}." if token else "No token is saved.")
    _warn_if_overridden(url)


@click.command()
@output_option
def dashboard(as_json: bool) -> None:
    """Print a single-use link that signs you in to the dashboard."""
    reply = connect().request("POST", "/login-links")
    if as_json:
        print_json(reply)
    else:
        click.echo(strip_controls(reply["url"]))


def _address(given: str | None) -> str:
    url = (given or os.environ.get("SKYWEB_URL") or (saved_login() or [""])[0]).strip()
    if not url:
        raise click.UsageError("Name the server: skyweb login https://HOST")
    if "://" not in url:
        url = f"http://{url}" if is_loopback(f"http://{url}") else f"https://{url}"
    return find_login(url, "unused")[0]


def _credentials(username: str | None, password_stdin: bool) -> dict[str, str]:
    if not password_stdin and not sys.stdin.isatty():
        raise click.UsageError("There is no terminal to ask on. Pass --username with --password-stdin, or --token.")
    username = username or click.prompt("Username (for single sign-on, use --browser)", err=True)
    return {"username": username, "password": read_secret("Password")}


def _approved_token(url: str) -> str:
    token = f"sky_{secrets.token_hex(24)}"
    digest = hashlib.sha256(token.encode()).hexdigest()
    link = f"{url}/login/cli/{digest}/"
    notice(f"Open this address, and approve if it shows the code {approval_code(digest)}:\n\n    {link}\n")
    has_desktop = sys.platform == "darwin" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
    if has_desktop and sys.stderr.isatty():
        click.launch(link)
    deadline = time.monotonic() + APPROVAL_TIMEOUT
    while not _token_owner(url, token):
        if time.monotonic() > deadline:
            raise ClientError(f"Nobody approved within {APPROVAL_TIMEOUT // 60} minutes. Run it again.")
        time.sleep(POLL_INTERVAL)
    return token


def _token_owner(url: str, token: str) -> dict[str, str] | None:
    try:
        return Connection(url, token, notice).call("GET", "/me", retry_for=RETRY_FOR)
    except ApiError as error:
        if error.status == 401:
            return None
        raise


def _warn_if_overridden(url: str) -> None:
    if os.environ.get("SKYWEB_TOKEN"):
        notice("SKYWEB_TOKEN is set, and commands use it until you unset it.")
    if os.environ.get("SKYWEB_URL", "").strip().rstrip("/") not in ("", url):
        notice("SKYWEB_URL names another server, and commands use it until you unset it.")
