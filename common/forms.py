from django import forms
from django.core.validators import MaxLengthValidator

from common.json_values import DEFAULT_MAX_CHARACTERS


class LengthLimitedForm(forms.BaseForm):
    """A mixin that limits each text field without a `max_length`, including those that `__init__` adds."""

    def full_clean(self) -> None:
        for field in self.fields.values():
            is_text = isinstance(field, forms.CharField) and not isinstance(field, forms.JSONField | forms.UUIDField)
            if is_text and not any(isinstance(validator, MaxLengthValidator) for validator in field.validators):
                field.validators.append(MaxLengthValidator(DEFAULT_MAX_CHARACTERS))
        super().full_clean()
