from django.db import migrations, models

import agents.models.users


class Migration(migrations.Migration):
    dependencies = [
        ("agents", "0007_stored_profile"),
        ("tenants", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="task",
            name="metadata",
            field=models.JSONField(blank=True, db_default={}, default=dict),
        ),
        migrations.AddField(
            model_name="task",
            name="retry_of",
            field=models.UUIDField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="task",
            name="user",
            field=models.CharField(
                blank=True,
                db_column="end_user",
                db_default="",
                default="",
                max_length=256,
                validators=[agents.models.users.validate_user],
            ),
        ),
        migrations.AddIndex(
            model_name="task",
            index=models.Index(
                condition=models.Q(("user", ""), _negated=True),
                fields=["tenant", "user", "created_at"],
                name="task_by_user",
            ),
        ),
        migrations.AddConstraint(
            model_name="task",
            constraint=models.UniqueConstraint(
                condition=models.Q(("retry_of__isnull", False)), fields=("retry_of",), name="task_retried_once"
            ),
        ),
    ]
