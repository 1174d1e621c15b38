from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("agents", "0012_task_input_history"),
        ("analytics", "0010_provider_credentials"),
        ("tenants", "0003_provider_credentials"),
    ]

    operations = [
        migrations.AddField(
            model_name="agenttotal",
            name="own_key_cost",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="daytotal",
            name="own_key_cost",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="usertotal",
            name="own_key_cost",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.AddIndex(
            model_name="llmcall",
            index=models.Index(
                condition=models.Q(("paid_by", "tenant")), fields=["created_at"], name="call_paid_by_tenant"
            ),
        ),
    ]
