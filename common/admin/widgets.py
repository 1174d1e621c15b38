from typing import Any

from django.utils.html import format_html_join
from django.utils.safestring import SafeString, mark_safe
from unfold.widgets import UnfoldAdminSelectWidget


class ManyChoicesSelect(UnfoldAdminSelectWidget):
    """For thousands of ungrouped choices. The usual widget renders two templates for each."""

    def optgroups(self, *args: Any, **kwargs: Any) -> list[Any]:
        return []

    def render(self, name: str, value: Any, attrs: Any = None, renderer: Any = None) -> SafeString:
        selected_values = self.format_value(value)
        rows = ((key, " selected" if str(key) in selected_values else "", label) for key, label in self.choices)
        options = format_html_join("", '<option value="{}"{}>{}</option>', rows)
        return mark_safe(super().render(name, value, attrs, renderer).replace("</select>", f"{options}</select>"))
