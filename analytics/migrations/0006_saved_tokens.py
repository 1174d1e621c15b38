from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("analytics", "0005_reservation_scope"),
    ]

    # In the order in which running workers lock these tables, so that the migration cannot deadlock with one.
    operations = [
        migrations.AddField(model_name=model_name, name=name, field=models.BigIntegerField(db_default=0))
        for model_name in ("daytotal", "agenttotal")
        for name in ("script_tokens", "encoded_tokens")
    ]
