from django.db import migrations, models

import agents.models.users


class Migration(migrations.Migration):
    dependencies = [
        ("agents", "0008_task_user"),
        ("tenants", "0002_user_daily_cap"),
    ]

    operations = [
        migrations.RemoveIndex(
            model_name="memory",
            name="memory_by_conversation",
        ),
        migrations.AddField(
            model_name="memory",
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
            model_name="memory",
            index=models.Index(fields=["tenant", "conversation_id", "user", "id"], name="memory_by_scope"),
        ),
    ]
