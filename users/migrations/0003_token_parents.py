import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("users", "0002_default_workspace"),
    ]

    operations = [
        migrations.AddField(
            model_name="token",
            name="is_sign_in",
            field=models.BooleanField(
                default=False, help_text="What is made with it outlives it.", verbose_name="a person's own sign-in"
            ),
        ),
        migrations.AddField(
            model_name="token",
            name="parent",
            field=models.ForeignKey(
                blank=True,
                help_text="The token that it ends with.",
                null=True,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="+",
                to="users.token",
            ),
        ),
        migrations.AddField(
            model_name="user",
            name="deactivations",
            field=models.PositiveIntegerField(default=0, editable=False),
        ),
    ]
