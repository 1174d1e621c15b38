from runtime.text.tool_signature import format_signature


def test_a_signature_holds_the_whole_schema_on_one_line():
    line = {"type": "object", "properties": {"sku": {"type": "string"}}, "required": ["sku"]}
    parameters = {
        "type": "object",
        "properties": {
            "id": {"type": "integer", "description": "The\norder", "minimum": 1},
            "state": {"type": "string", "enum": ["open", "on hold"], "default": "open"},
            "lines": {"type": "array", "items": line},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "odd name": {"type": "object"},
        },
        "required": ["id"],
        "additionalProperties": False,
    }

    assert format_signature("order.edit", "Edits\nan order.", parameters) == (
        'order.edit(id: integer (The order minimum=1), state?: "open"|"on hold" (default="open"), '
        'lines?: Array<{sku: string}>, note?: string | null, "odd name"?: object) (additionalProperties=false) '
        "Edits an order."
    )


def test_a_tool_without_parameters_has_empty_brackets():
    assert format_signature("ping", "", {"type": "object", "properties": {}}) == "ping()"
