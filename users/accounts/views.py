"""The dashboard's pages for users, and each user's own account page."""

from django.contrib import messages
from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.views.decorators.http import require_POST

from skyweb.base.web.confirmation import confirm
from skyweb.base.web.paging import page_of
from users.access import caller_of, get_user, visible_users
from users.accounts import actions, forms, replies
from users.accounts.questions import ask_to_remove
from users.models import fold
from users.passwords import lockouts
from users.passwords.forms import ChangePassword, ResetPassword
from users.web.action_forms import ActionForm, render_forms_page


def account(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    page_forms: list[ActionForm] = [forms.EditOwnEmail(request, caller.user)]
    if caller.user.has_password or caller.is_admin:
        page_forms.append(ChangePassword(request))
    return render_forms_page(request, "account", page_forms, account=replies.user_out(caller, caller.user))


def user_list(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    caller.require_admin("list users")
    page_forms = [forms.NewUser(request), forms.ImportUsers(request)]
    found = visible_users(caller)
    if search := request.GET.get("search", "").strip():
        found = found.filter(Q(folded_name__contains=fold(search)) | Q(email__icontains=search))
    page = page_of(request, found)
    users = replies.users_out(caller, page)
    return render_forms_page(request, "users", page_forms, users=users, page=page, search=search)


def user_detail(request: HttpRequest, username: str) -> HttpResponse:
    caller = caller_of(request)
    caller.require_admin("manage users")
    user = get_user(caller, username)
    page_forms = [forms.EditUser(request, user), *[ResetPassword(request, user)] * (not user.is_service)]
    return render_forms_page(request, "user", page_forms, account=replies.user_out(caller, user))


@require_POST
def unlock_user(request: HttpRequest, username: str) -> HttpResponse:
    user = lockouts.unlock_user(caller_of(request), username)
    messages.success(request, f"Lifted the lock-out of {user}.")
    return redirect("user", user.username)


@require_POST
def remove_user(request: HttpRequest, username: str) -> HttpResponse:
    caller = caller_of(request)
    caller.require_admin("remove users")
    confirm(request, ask_to_remove(caller, get_user(caller, username)))
    actions.remove_user(caller, username)
    messages.success(request, f"Removed {username}.")
    return redirect("users")
