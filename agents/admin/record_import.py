"""The import page. The browser uploads the file again to confirm, so the server stores nothing in between."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.urls import reverse
from django_htmx.http import HttpResponseClientRedirect
from unfold.widgets import UnfoldAdminFileFieldWidget, UnfoldAdminSelectWidget, UnfoldAdminTextInputWidget

from agents.admin.pages import render_admin_page
from agents.models.records import Product, Record, format_price
from agents.records.importing.columns import EXTRAS_FIELDS, IGNORE_TARGET, convert_header_to_key
from agents.records.importing.imports import ImportReport, Upload, import_records, is_price_column_missing
from agents.records.importing.matching import RecordChange
from agents.records.importing.options import MAX_BYTES, MAX_ROWS, ImportOptions, OptionsSerializer
from agents.records.importing.table import read_columns
from common.admin.widgets import ManyChoicesSelect
from common.api.errors import build_validation_error
from common.errors import ApiError
from runtime.text.strings import compute_digest, dump_compact_json, truncate_text
from tenants.audit import Actor
from tenants.models import Tenant


class ImportForm(forms.Form):
    tenant = forms.ModelChoiceField(
        Tenant.objects.filter(erasure_started_at=None).order_by("name"),
        label="Organisation",
        widget=UnfoldAdminSelectWidget,
    )
    file = forms.FileField(
        help_text=f"CSV or xlsx, up to {MAX_BYTES // 2**20} MiB and {MAX_ROWS:,} rows.",
        widget=UnfoldAdminFileFieldWidget(attrs={"accept": ".csv,.tsv,.txt,.xlsx"}),
    )

    def __init__(self, model: type[Record], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name, option in OptionsSerializer().fields.items():
            # The column mapping has its own inputs, which depend on the file.
            if name != "columns" and (model is Product or name not in ("decimal", "currency")):
                choices = [("", ""), *getattr(option, "choices", {}).items()]
                widget = UnfoldAdminSelectWidget(choices=choices) if choices[1:] else UnfoldAdminTextInputWidget()
                self.fields[name] = forms.CharField(required=False, help_text=option.help_text or "", widget=widget)

    def build_options(self) -> ImportOptions:
        option_values = {
            name: value for name, value in self.cleaned_data.items() if value and name not in self.base_fields
        }
        data: Any = self.data
        pairs = zip(data.getlist("column_header"), data.getlist("column_target"), strict=False)
        option_values["columns"] = dump_compact_json({header: target for header, target in pairs if target})
        serializer = OptionsSerializer(data=option_values)
        if not serializer.is_valid():
            raise build_validation_error(serializer.errors)
        return ImportOptions(**serializer.validated_data)


def render_import_page(request: HttpRequest, model: type[Record]) -> HttpResponse:
    context: dict[str, Any] = {"opts": model._meta, "extras_field": EXTRAS_FIELDS[model]}
    if request.method != "POST":
        form = ImportForm(model, initial={"tenant": request.GET.get("tenant__id__exact") or _get_sole_tenant()})
        title = f"Import {model._meta.verbose_name_plural}"
        return render_admin_page(request, "agents/import/page.html", title, model, form=form, **context)
    try:
        return _preview_or_import(request, model, context)
    except ApiError as error:
        errors = [
            (location.capitalize().replace("_", " "), " ".join(field_errors))
            for location, field_errors in error.fields.items()
        ]
        context["errors"] = errors or [("File", error.message)]
        return TemplateResponse(request, "agents/import/errors.html", context)


def _get_sole_tenant() -> Tenant | None:
    tenants = Tenant.objects.all()[:2]
    return tenants[0] if len(tenants) == 1 else None


def _preview_or_import(request: HttpRequest, model: type[Record], context: dict[str, Any]) -> HttpResponse:
    form = ImportForm(model, request.POST, request.FILES)
    if not form.is_valid():
        raise ApiError(
            "",
            fields={str(form[name].label): list(map(str, field_errors)) for name, field_errors in form.errors.items()},
        )
    tenant, upload, options = (
        form.cleaned_data["tenant"],
        Upload.from_file(form.cleaned_data["file"]),
        form.build_options(),
    )
    # A confirmation is valid only for the previewed input. Any change to the form produces a new preview.
    fingerprint = compute_digest(str(tenant.pk), upload.sha256, repr(options))
    confirmed = request.POST.get("confirm") == fingerprint
    try:
        report = import_records(Actor.from_request(request), model, tenant, upload, options, dry_run=not confirmed)
    except ApiError:
        # The mapping may be the cause, so it stays editable unless the header itself is unreadable.
        with suppress(ApiError):
            targets = {
                column.header: column.format_target(model) for column in read_columns(model, upload.content, options)
            }
            context["mapping_rows"] = _build_mapping_rows(model, targets, options.columns)
            context["is_mapping_open"] = True
        raise
    if confirmed:
        counts = f"{report.created:,} created, {report.updated:,} updated, {report.unchanged:,} unchanged"
        messages.success(request, f"Imported {upload.name} for {tenant}: {counts}.")
        changelist_url = reverse(f"admin:agents_{model.kind}_changelist")
        return HttpResponseClientRedirect(f"{changelist_url}?tenant__id__exact={tenant.pk}")
    context |= {"report": report, "tenant": tenant, "fingerprint": fingerprint, **_build_preview_table(model, report)}
    context["mapping_rows"] = _build_mapping_rows(model, report.columns, options.columns)
    context["is_mapping_open"] = bool(options.columns) or is_price_column_missing(model, report.columns)
    return TemplateResponse(request, "agents/import/preview.html", context)


def _build_mapping_rows(
    model: type[Record], targets: dict[str, str], mapping: Mapping[str, str]
) -> list[dict[str, str]]:
    """Return a select for each header in `targets`. Its empty choice means automatic detection."""
    selected_targets = {convert_header_to_key(header): target for header, target in mapping.items()}
    rows = []
    for number, (header, target) in enumerate(targets.items(), 1):
        selected = selected_targets.get(convert_header_to_key(header), "")
        options = [
            *model.get_editable_fields(),
            f"{EXTRAS_FIELDS[model]}.{convert_header_to_key(header)}",
            IGNORE_TARGET,
        ]
        choices = [("", "Automatic" if selected else f"Automatic: {target}"), *((name, name) for name in options)]
        select = ManyChoicesSelect(choices=choices).render("column_target", selected, {"id": f"column-{number}"})
        rows.append({"header": header, "select": select})
    return rows


def _build_preview_table(model: type[Record], report: ImportReport) -> dict[str, Any]:
    mapped_fields = {"name", *(target.partition(".")[0] for target in report.columns.values())}
    if "price" in mapped_fields:
        mapped_fields.add("currency")
    names = [name for name in model.get_editable_fields() if name in mapped_fields]
    return {
        "headings": [getattr(model._meta.get_field(name), "verbose_name", name) for name in names],
        "rows": [(change, [_build_preview_cell(change, name) for name in names]) for change in report.rows],
    }


def _build_preview_cell(change: RecordChange, name: str) -> tuple[str, str]:
    """Return the formatted new value of the field `name`, and the old value if it changes."""
    replaced = _format_value(name, change.before[name]) if change.before and name in change.before else ""
    return _format_value(name, change.values[name]), replaced


def _format_value(name: str, value: Any) -> str:
    if isinstance(value, dict):
        value = ", ".join(
            f"{key}: {item if isinstance(item, str) else dump_compact_json(item)}" for key, item in value.items()
        )
    if value is None:
        return ""
    return format_price(value) if name == "price" else truncate_text(str(value), 160)
