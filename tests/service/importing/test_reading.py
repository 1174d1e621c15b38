from datetime import date
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agents.models import Product
from agents.records.importing import table
from agents.records.importing import workbook as workbook_module
from agents.records.importing.prices import parse_price
from tests.service.importing.files import build_workbook, get_error_message, post_import, replace_workbook_xml

PLAIN_CSV = 'SKU,Name,Price,Currency,Shell colour\n007,"Kettle, café",1234.50,EUR,red\n010,Mug,8,EUR,\n'
EXPECTED_PRODUCTS = [
    ("007", "Kettle, café", Decimal("1234.5"), "EUR", {"shell_colour": "red"}),
    ("010", "Mug", Decimal(8), "EUR", {}),
]
PRICE_WORKBOOK = build_workbook(
    ["Price list"],
    [],
    [None, "SKU", "Name", "Price", "Shell colour"],
    [None, 7, "Kettle, café", 1234.5000000000002, "red"],
    [None, "010", "Mug", 8],
    formats={"B4": "000", "D4": "#,##0.00\\ [$€-407]", "D5": '"€"0.00', "F9": "0.00"},
)
FORMULA_WORKBOOK = build_workbook(["Name", "SKU", "Price"], ["Mug", "M", "=4*2"])


def list_stored_products():
    return list(Product.objects.order_by("id").values_list("sku", "name", "price", "currency", "attributes"))


@pytest.mark.parametrize(
    "content",
    [
        PLAIN_CSV,
        "\ufeff" + PLAIN_CSV.replace("\n", "\r\n"),
        PLAIN_CSV.replace("\n", "\r"),
        "Name,Spring list\n,,,,\n" + PLAIN_CSV.replace("\n", "\n\n,,,,\n"),
        "sep=;\nsku;PRODUCT NAME;Price (€);shell_Colour;\n007;Kettle, café;1.234,50;red;\n010;Mug;8,00;;\n",
        " Sku \tname\tUnit price\tSHELL COLOUR\n007\tKettle, café\t1\u202f234,5 €\tred\n010\tMug\tEUR 8\n",
        'SKU, Name, Price, Currency, Shell colour\n007, "Kettle, café", "€1,234.50", eur, red,\n010, Mug, 8, €,,',
        PLAIN_CSV.replace("007", '="007"').replace("010", "'010"),
        PRICE_WORKBOOK,
        replace_workbook_xml(PRICE_WORKBOOK, b'<dimension ref="A1:F9"', b'<dimension ref="A1:C4"'),
    ],
    ids=[
        "plain",
        "windows",
        "mac",
        "title",
        "semicolons",
        "tabs",
        "typed",
        "escaped SKU",
        "xlsx",
        "xlsx with a wrong size",
    ],
)
def test_every_file_format_gives_the_same_products(api, content):
    assert post_import(api, content).status_code == 200
    assert list_stored_products() == EXPECTED_PRODUCTS


@pytest.mark.parametrize(
    ("content", "expected_fragments", "option", "expected"),
    [
        ("Name;Price\nMug;1.234", ["Line 2", "“1.234”", "Set decimal"], {"decimal": "comma"}, {"price": "1234.00"}),
        ("Name;Price\nMug;1,234", ["Line 2", "“1,234”", "Set decimal"], {"decimal": "comma"}, {"price": "1.234"}),
        ("Name;Price\nMug;¥500", ["Line 2", "“¥”", "Set currency"], {"currency": "jpy"}, {"currency": "JPY"}),
        ("Name\nCafé".encode("cp1252"), ["Line 2", "Caf", "encoding"], {"encoding": "windows-1252"}, {"name": "Café"}),
        ("Name\nCafé".encode("utf-16"), ["Line 1", "utf-16"], {"encoding": "utf-16"}, {"name": "Café"}),
        ("Name,Price\nMug,8\nTotal,8", ["Line 3", "“Total | 8”", "doubtful_rows"], {"doubtful_rows": "skip"}, {}),
        ("Name,Price\nTotal,8", ["Line 2", "totals row"], {"doubtful_rows": "import"}, {"name": "Total"}),
        ("Name,Price\nMug,8\n\nPrices include VAT", ["Line 4", "a note"], {"skip_lines": "4"}, {}),
        ("Name,Price\nMug,8\n```", ["Line 3", "dividing line"], {"doubtful_rows": "skip"}, {}),
        ("Name,Colour\n----,----\nMug,red", ["Line 2", "dividing line"], {"doubtful_rows": "skip"}, {}),
        ("Name,Colour\nname,colour\nMug,red", ["Line 2", "second header"], {"doubtful_rows": "skip"}, {}),
        (FORMULA_WORKBOOK, ["Line 2", "“=4*2” in C2", "formulas"], {"formulas": "empty"}, {"price": None}),
        (
            replace_workbook_xml(FORMULA_WORKBOOK, b"<v />", b"<v>0</v>"),
            ["no saved value"],
            {"formulas": "empty"},
            {"price": None},
        ),
        (
            build_workbook(
                ["Name"], ["Old mug"], edit=lambda book: [*map(book.create_sheet("New").append, [["Name"], ["Mug"]])]
            ),
            ["“Sheet”, “New”", "Set sheet"],
            {"sheet": "new"},
            {"name": "Mug"},
        ),
    ],
    ids=range(14),
)
def test_ambiguous_input_is_rejected_until_an_option_resolves_it(api, content, expected_fragments, option, expected):
    message = get_error_message(post_import(api, content))
    assert [fragment for fragment in expected_fragments if fragment not in message] == []
    assert list_stored_products() == []
    assert post_import(api, content, **option).json()["created"] == 1
    assert api.get("/api/v1/products").json()["results"][0].items() >= expected.items()


def test_the_decimal_mark_is_detected_from_other_prices_and_reported(api):
    report = post_import(api, "Spring list\nName;Price\nTent;1.234\nMug;8,50").json()
    assert [row["record"]["price"] for row in report["rows"]] == ["1234.00", "8.50"]
    assert report["notes"] == ["Line 1 is left out: “Spring list”.", "Prices are read with a decimal comma."]


def test_workbook_cells_are_read_according_to_their_type_and_format(api):
    content = build_workbook(
        ["Name", "Category", "Price", "Launch", "Margin", "In stock"],
        ["Tent", "Camp", 1.234, date(2027, 3, 1), 0.15, True],
        ["Mug", None, "=4*2"],
        formats={"E2": "0%"},
        edit=lambda book: (book.active.merge_cells("B2:B3"), book.create_sheet("Empty")),
    )
    tent, mug = (
        row["record"] for row in post_import(api, replace_workbook_xml(content, b"<v />", b"<v>8</v>")).json()["rows"]
    )
    assert (tent["price"], mug["price"], mug["category"]) == ("1.234", "8.00", "Camp")
    assert tent["attributes"] == {"launch": "2027-03-01", "margin": "15%", "in_stock": "TRUE"}


@pytest.mark.parametrize("target", [b'Target="/xl/worksheets/', b'Target="worksheets/'], ids=["absolute", "relative"])
def test_merged_cells_are_read_from_the_selected_sheet(api, target):
    def insert_empty_sheet(book):
        book.active.merge_cells("B2:B3")
        book.create_sheet("Empty", 0)

    content = build_workbook(["Name", "Category"], ["Tent", "Camp"], ["Mug"], edit=insert_empty_sheet)
    rows = post_import(api, replace_workbook_xml(content, b'Target="/xl/worksheets/', target)).json()["rows"]
    assert [row["record"]["category"] for row in rows] == ["Camp", "Camp"]


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        ("\n\n", "empty"),
        ("Name,Price", "no rows"),
        ("Artikel,Preis\nMug,8", "Line 1: No column is headed “name” or “sku”"),
        ("Name,Price,Unit price\nMug,8,9", "both read as price"),
        ("Name,Price\nMug,8,50", "Line 2: “50” is in column 3"),
        ("Name,Price,Colour\nCup,8,red\nMug,8,50,", "Line 3: “Mug | 8 | 50” has more cells"),
        ('Name,Price\n"Two\nlines",8\n"Mug,8\nCup,9', "Line 4: This is not valid CSV"),
        ("Name,Price\nMug,on request", "“on request” is not a number"),
        ("Name,Price\nMug,8 PCS", "“8 PCS” is not a number"),
        (build_workbook(["Name", "Price"], ["Mug", 8], formats={"B2": "0.00 [$₸-43F]"}), "currency “₸”"),
        ("Name;Price\nMug;12,34,5", "not a number"),
        ("Name,Price\nMug,-8", "price “-8”: Ensure this value is greater"),
        ("Name,Price,Currency\nMug,€8,USD", "“USD” and “€” disagree"),
        ("Name,Price,Currency\nMug,8,euro", "currency “euro”: Use an ISO 4217 code"),
        ("Name,Colour\nMug,#N/A", "“#N/A” under “Colour”"),
        ("Name,SKU\nMug,4.00638E+12", "Format the column as text"),
        (build_workbook(["Name", "SKU"], ["Mug", date(2027, 3, 1)]), "Format the column as text"),
        ("Name,Attributes\nMug,[1]", "Must be an object"),
        ("Name,Archived\nMug,maybe", "yes or no"),
        (f"Name\n{'x' * 201}", "no more than 200 characters"),
        (f"Name,Notes\nMug,{'x' * 100_000}", "attributes: Must be at most"),
        (PRICE_WORKBOOK[:-40], "damaged"),
        (b"\xd0\xcf\x11\xe0", "Save it as .xlsx"),
    ],
    ids=range(23),
)
def test_an_invalid_file_is_refused_with_its_cause(api, content, expected_error):
    assert expected_error in get_error_message(post_import(api, content))
    assert list_stored_products() == []


@pytest.mark.parametrize(
    ("module", "limit", "value", "content", "expected_error"),
    [
        (table, "MAX_BYTES", 20, PLAIN_CSV, "20 bytes"),
        (table, "MAX_ROWS", 1, PLAIN_CSV, "1 rows"),
        (table, "MAX_COLUMNS", 4, PLAIN_CSV, "4 columns"),
        (table, "MAX_CELLS", 9, PLAIN_CSV, "9 cells"),
        (workbook_module, "MAX_UNZIPPED_BYTES", 9_000, PRICE_WORKBOOK, "9,000 bytes when unzipped"),
        (workbook_module, "MAX_CELLS", 9, PRICE_WORKBOOK, "9 cells"),
        (workbook_module, "MAX_ROWS", 1, build_workbook(*[["Name"]] * 52), "1 rows"),
    ],
    ids=range(7),
)
def test_a_file_past_a_limit_is_too_large(api, monkeypatch, module, limit, value, content, expected_error):
    monkeypatch.setattr(module, limit, value)
    response = post_import(api, content)
    assert (response.status_code, f"more than {expected_error}" in get_error_message(response)) == (413, True)


@settings(derandomize=True, deadline=None)
@given(
    st.decimals(0, 10**9, places=2),
    st.sampled_from([",.", ".,", " ,", "'.", "\xa0,"]),
    st.sampled_from(["{}", "${}", "{} €", "CHF {}"]),
)
def test_a_price_with_cents_needs_no_option_in_any_style(amount, marks, layout):
    text = layout.format(f"{amount:,.2f}".translate(str.maketrans(",.", marks)))
    assert Decimal(parse_price(text, "").amount) == amount
