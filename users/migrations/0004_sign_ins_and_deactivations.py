from django.db import migrations


def fill(apps, schema_editor):
    Token, User, AuditEntry = (apps.get_model("users", name) for name in ("Token", "User", "AuditEntry"))
    # Only its name marked a sign-in's token, and anyone could give that name to one that they made.
    details = AuditEntry.objects.filter(action="token.create").values_list("detail", flat=True)
    made = {detail.partition(" ")[0] for detail in details}
    named = Token.objects.filter(name__in=["skyweb login", "sky api login", "skyweb up"], revoked_at=None)
    for token in list(named):
        if str(token.id) not in made:
            Token.objects.filter(id=token.id).update(is_sign_in=True)
    User.objects.filter(is_active=False).update(deactivations=1)
    Token.objects.filter(purpose="link", user__is_active=False).delete()


class Migration(migrations.Migration):
    dependencies = [("users", "0003_token_parents")]
    operations = [migrations.RunPython(fill, migrations.RunPython.noop)]
