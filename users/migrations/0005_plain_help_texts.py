import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("users", "0004_sign_ins_and_deactivations"),
    ]

    operations = [
        migrations.AlterField(
            model_name="secret",
            name="owner",
            field=models.ForeignKey(
                help_text="The user who first stored the secret.",
                on_delete=django.db.models.deletion.PROTECT,
                related_name="secrets",
                to=settings.AUTH_USER_MODEL,
            ),
        ),
        migrations.AlterField(
            model_name="token",
            name="is_sign_in",
            field=models.BooleanField(
                default=False,
                help_text="Tokens created with a sign-in have no parent, so they outlive it.",
                verbose_name="a person's own sign-in",
            ),
        ),
        migrations.AlterField(
            model_name="token",
            name="parent",
            field=models.ForeignKey(
                blank=True,
                help_text="The token that created this one. This one stops working when that one does.",
                null=True,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="+",
                to="users.token",
            ),
        ),
        migrations.AlterField(
            model_name="user",
            name="is_service",
            field=models.BooleanField(
                default=False, help_text="A service account has tokens and no password.", verbose_name="service account"
            ),
        ),
        migrations.AlterField(
            model_name="workspace",
            name="allowed_infra",
            field=models.JSONField(
                blank=True, help_text="A list of `local`, `KIND` and `KIND/NAME`. Null allows any infra.", null=True
            ),
        ),
    ]
