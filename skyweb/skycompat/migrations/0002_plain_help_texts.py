from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("skycompat", "0001_initial"),
    ]

    operations = [
        migrations.AlterField(
            model_name="request",
            name="by_job",
            field=models.PositiveBigIntegerField(
                blank=True, help_text="The id of the job whose token made the call.", null=True
            ),
        ),
        migrations.AlterField(
            model_name="request",
            name="details",
            field=models.JSONField(
                default=dict, help_text="The job that the request waits for, and the logs that it refers to."
            ),
        ),
    ]
