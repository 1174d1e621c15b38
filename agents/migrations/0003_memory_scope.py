import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("agents", "0002_task_min_worker_version"),
        ("tenants", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="memory",
            name="conversation_id",
            field=models.CharField(
                db_default="", default="", editable=False, max_length=200, verbose_name="conversation"
            ),
        ),
        migrations.AddField(
            model_name="memory",
            name="key",
            field=models.ForeignKey(
                db_index=False,
                editable=False,
                null=True,
                on_delete=django.db.models.deletion.SET_NULL,
                related_name="+",
                to="tenants.apikey",
            ),
        ),
        migrations.AddIndex(
            model_name="memory",
            index=models.Index(fields=["tenant", "conversation_id", "id"], name="memory_by_conversation"),
        ),
    ]
