"""Shop exports, headers in other languages, and the column mapping."""

import json
from decimal import Decimal

import pytest
from playwright.sync_api import expect

from agents.models import Product, Segment
from tests.service.importing.files import get_error_message, post_import

WOOCOMMERCE = """\
ID,Type,SKU,Name,Description,"Sale price","Regular price",Categories,Parent,"Attribute 1 name","Attribute 1 value(s)"
10,simple,K-1,Kettle,Light.\\nSteel.,35,39.90,"Camp > Cooking, Sale",,,
11,variable,T-1,Tent,Dry.,,,Camp,,Size,"Small, Large"
12,variation,T-1-S,"Tent - Small",,,199,,T-1,Size,Small
13,variable,,Mug,,,,Kitchen,,Colour,"Red, Blue"
14,variation,,Mug,,,8,,id:13,Colour,Red
15,variation,,Mug,Rare.,,9,,id:13,Colour,Blue
"""
SHOPIFY_ROWS = """
tent,Tent,<p>Dry.</p>,Acme,Camp,Size,Small,Colour,Red,'007,199.00,https://shop.example/1.jpg
tent,,,,,,Large,,Red,,249.00,
tent,,,,,,,,,,,https://shop.example/2.jpg
mug,Mug,,Acme,Kitchen,Title,Default Title,,,M-1,8.00,
"""
SHOPIFY_OPTIONS = "Option1 Name,Option1 Value,Option2 Name,Option2 Value"
SHOPIFY = f"Handle,Title,Body (HTML),Vendor,Type,{SHOPIFY_OPTIONS},Variant SKU,Variant Price,Image Src{SHOPIFY_ROWS}"
NEWER_SHOPIFY = f"URL handle,Title,Description,Vendor,Type,{SHOPIFY_OPTIONS},SKU,Price,Product image URL{SHOPIFY_ROWS}"
UNKNOWN_HEADERS = "Artikel;Netto;Brutto (EUR);Intern\nKessel;33,53;39,90;x\n"


def get_products(*fields):
    return list(Product.objects.order_by("id").values_list(*fields))


def test_a_woocommerce_export_gives_regular_prices_and_variations_inherit_from_their_parent(api):
    report = post_import(api, WOOCOMMERCE).json()
    assert get_products("sku", "name", "price", "category", "description") == [
        ("K-1", "Kettle", Decimal("39.90"), "Camp > Cooking, Sale", "Light.\nSteel."),
        ("T-1", "Tent", None, "Camp", "Dry."),
        ("T-1-S", "Tent - Small", 199, "Camp", "Dry."),
        ("", "Mug", None, "Kitchen", ""),
        ("", "Mug - Red", 8, "Kitchen", ""),
        ("", "Mug - Blue", 9, "Kitchen", "Rare."),
    ]
    assert (report["columns"]["Regular price"], report["rows"][0]["record"]["attributes"]["sale_price"]) == (
        "price",
        "35",
    )
    assert post_import(api, WOOCOMMERCE).json()["unchanged"] == 6


@pytest.mark.parametrize(
    ("original", "edited"),
    [
        (WOOCOMMERCE, WOOCOMMERCE.replace("13,variable", "13.0,variable").replace("value(s)", "value\uff08s\uff09")),
        (SHOPIFY, SHOPIFY.replace("(HTML)", "\uff08HTML\uff09")),
        (SHOPIFY, SHOPIFY.replace("tent,Tent", "T\u00e9nt,Tent").replace("tent,,", "te\u0301nt,,")),
    ],
    ids=["float id", "full-width brackets", "case and accents"],
)
def test_an_export_that_another_program_saved_gives_the_same_products(api, original, edited):
    post_import(api, original)
    expected = get_products("sku", "name", "price", "category", "description")
    Product.objects.all().delete()
    post_import(api, edited)
    assert get_products("sku", "name", "price", "category", "description") == expected


def test_a_woocommerce_category_list_is_truncated_to_the_entries_that_fit(api):
    categories = [f"Camp > Category {number:02}" for number in range(12)]
    content = f'ID,Type,SKU,Name,Sale price,Regular price,Categories\n1,simple,K,Kettle,,8,"{", ".join(categories)}"'
    assert (
        "Categories that do not fit in 200 characters are left out, from line 2."
        in post_import(api, content).json()["notes"]
    )
    assert get_products("price", "category") == [(8, ", ".join(categories[:10]))]


@pytest.mark.parametrize("content", [SHOPIFY, NEWER_SHOPIFY], ids=["older", "newer"])
def test_a_shopify_export_gives_one_product_for_each_variant(api, content):
    report = post_import(api, content).json()
    assert get_products("sku", "name", "price", "category", "description") == [
        ("007", "Tent - Small / Red", 199, "Camp", "<p>Dry.</p>"),
        ("", "Tent - Large / Red", 249, "Camp", "<p>Dry.</p>"),
        ("M-1", "Mug", 8, "Kitchen", ""),
    ]
    assert report["rows"][1]["record"]["attributes"].items() >= {"vendor": "Acme", "option1_name": "Size"}.items()
    assert "Rows that only add an image are left out: 1." in report["notes"]
    assert post_import(api, content).json()["unchanged"] == 3


def test_shopify_rows_may_be_in_any_order_and_type_fills_an_empty_category(api):
    header = "Handle,Title,Product Category,Type,Option1 Value,Variant Price\n"
    post_import(api, header + "tent,,,,Large,2\nmug,Mug,Home > Mugs,Kitchen,,3\ntent,Tent,,Camp,Small,1")
    assert get_products("name", "category") == [
        ("Tent - Large", "Camp"),
        ("Mug", "Home > Mugs"),
        ("Tent - Small", "Camp"),
    ]


def test_a_shopify_variant_whose_handle_has_no_title_is_refused(api):
    message = get_error_message(post_import(api, "Handle,Title,Variant SKU,Variant Price\ntent,Tent,T,1\nmug,,M,2"))
    assert "Line 3: No row of the handle “mug” has a title" in message


@pytest.mark.parametrize(
    ("header", "variant"),
    [
        ("Handle,Title,Body (HTML),Option1 Value", "p,,,{}"),
        ("SKU,Name,Description,Parent,Type,Regular price", "{},V,,p"),
    ],
    ids=["shopify", "woocommerce"],
)
def test_a_small_file_cannot_expand_without_limit(api, header, variant):
    rows = [header, f"p,Tent,{'x' * 20_000}", *map(variant.format, range(5_001))]
    response = post_import(api, "\n".join(rows), dry_run=True)
    assert (response.status_code, "100,000,000 characters" in get_error_message(response)) == (413, True)


def test_a_handle_column_alone_is_not_a_shopify_export(api):
    post_import(api, "Name,Handle,Type\nKettle,wood,stovetop")
    assert get_products("category", "attributes") == [("", {"handle": "wood", "type": "stovetop"})]


@pytest.mark.parametrize(
    "header",
    [
        "SKU;Name;Beschreibung;Kategorie;Preis;Währung",
        "Art.-Nr.;Bezeichnung;BESCHREIBUNG;Warengruppe;Verkaufspreis;Waehrung",
        "Référence;Désignation;Description;Catégorie;Prix unitaire;Devise",
        "UGS;Nom;Description;Categories;Tarif régulier;Devise",
        "Código;Nombre;Descripción;Categoría;Precio;Moneda",
        "Codice articolo;Nome;Descrizione;Categoria;Prezzo;Valuta",
        "Artikelnummer;Naam;Omschrijving;Categorie;Prijs;Valuta",
        "Referência;Nome;Descrição;Categoria;Preço;Moeda",
        "Kod produktu;Nazwa;Opis;Kategoria;Cena;Waluta",
        "Artikelnr;Namn;Beskrivning;Kategori;Pris;Valuta",
        "Item number;Title;Description;Category;List price;Currency code",
    ],
)
def test_common_european_headers_are_read(api, header):
    post_import(api, f"{header}\nK-1;Kessel;Leicht;Küche;39,90;EUR")
    fields = ("sku", "name", "description", "category", "price", "currency", "attributes")
    assert get_products(*fields) == [("K-1", "Kessel", "Leicht", "Küche", Decimal("39.90"), "EUR", {})]


@pytest.mark.parametrize("header", ["Preis (EUR)", "Prix en €", "Regular price [EUR]"])
def test_a_translated_price_header_may_name_the_currency(api, header):
    post_import(api, f"Name;{header}\nMug;8")
    assert get_products("price", "currency") == [(8, "EUR")]


def test_a_synonym_never_displaces_the_fields_own_column(api):
    post_import(api, "Title,Name,Preis,Price\nDr,Mug,7,8")
    assert get_products("name", "price", "attributes") == [("Mug", 8, {"title": "Dr", "preis": "7"})]


def test_segments_take_translated_headers_too(api):
    post_import(api, "Nom;Beschreibung;Preis\nHikers;Outdoors;low", kind="segments")
    assert Segment.objects.values_list("name", "description", "criteria").get() == (
        "Hikers",
        "Outdoors",
        {"preis": "low"},
    )


def test_a_product_file_with_no_price_column_says_so(api):
    [note] = post_import(api, "Name,Netto\nMug,8").json()["notes"]
    assert note.startswith("No column is read as the price")
    assert post_import(api, "Name\nHikers", kind="segments").json()["notes"] == []


def test_a_mapping_assigns_renames_and_ignores_columns(api):
    mapping = {"artikel": "name", "Brutto (EUR)": "price", "Netto": "attributes.net_price", "Intern": "ignore"}
    columns = post_import(api, "Preisliste\n" + UNKNOWN_HEADERS, columns=json.dumps(mapping)).json()["columns"]
    assert get_products("name", "price", "currency", "attributes") == [
        ("Kessel", Decimal("39.90"), "EUR", {"net_price": "33,53"})
    ]
    assert post_import(api, UNKNOWN_HEADERS, columns=json.dumps(columns)).json()["unchanged"] == 1


def test_a_mapping_overrides_the_detected_column(api):
    post_import(api, "Name,Price,Valeur,Notes\nMug,8,6,#N/A", columns='{"Valeur": "price", "Notes": "ignore"}')
    assert get_products("price", "currency", "attributes") == [(6, "USD", {"price": "8"})]


@pytest.mark.parametrize(
    ("mapping", "expected_error"),
    [
        ("Artikel=name", "JSON object"),
        ('["name"]', "JSON object"),
        ('{"Artikel": 1}', "JSON object"),
        ('{"Artikel": "title"}', "“title” is not a target"),
        ('{"Artikel": "name", "Netto": "criteria.net"}', "“criteria.net” is not a target"),
        ('{"Artikel": "name", "Netto": "attributes."}', "“attributes.” is not a target"),
        ('{"Artikel": "name", "Preis": "price"}', "No column is headed “Preis”"),
        ('{"Artikel": "name", "Netto": "price", "Intern": "price"}', "both read as price"),
        ('{"Netto": "price"}', "No column is headed “name” or “sku”"),
    ],
)
def test_an_invalid_mapping_is_refused_with_its_cause(api, mapping, expected_error):
    assert expected_error in get_error_message(post_import(api, UNKNOWN_HEADERS, columns=mapping))


@pytest.mark.parametrize(
    ("price", "expected"),
    [("3.990E+01", "39.90"), ("3,990E+01", "39.90"), ("1.234e3", "1234"), ("5E-02", "0.05"), ("39,- €", "39")],
)
def test_a_price_may_be_in_scientific_notation_or_end_in_a_dash(api, price, expected):
    post_import(api, f"Name;Price\nMug;{price}")
    assert get_products("price") == [(Decimal(expected),)]


@pytest.mark.parametrize("price", ["1E+99", "1E-99", "1E+999999999", "E+01"])
def test_an_exponent_out_of_range_is_refused(api, price):
    assert f"“{price}”" in get_error_message(post_import(api, f"Name;Price\nMug;{price}"))


def test_staff_map_unknown_headers_in_the_preview(admin_page, tenant):
    page = admin_page
    page.goto("/admin/agents/product/import/")
    page.set_input_files("#id_file", {"name": "list.csv", "mimeType": "text/csv", "buffer": UNKNOWN_HEADERS.encode()})
    page.get_by_role("button", name="Preview").click()
    expect(page.locator("#import-problems")).to_contain_text("No column is headed")

    page.get_by_label("Artikel").select_option("name")
    expect(page.locator("#import-preview")).to_contain_text("No column is read as the price")
    page.get_by_label("Brutto (EUR)").select_option("price")
    expect(page.locator("#import-preview")).to_contain_text("Brutto (EUR) → price")
    page.get_by_role("button", name="Import for Acme").click()
    page.get_by_text("1 created").wait_for()
    assert get_products("name", "price", "attributes") == [
        ("Kessel", Decimal("39.90"), {"netto": "33,53", "intern": "x"})
    ]


@pytest.mark.parametrize(
    ("header", "value"),
    [("Nombre", "12"), ("Designation", "Class B"), ("Valuta", "2027-01-08"), ("Product Price (EUR)", "35")],
)
def test_a_header_that_only_resembles_a_synonym_stays_an_attribute(api, header, value):
    post_import(api, "SKU,Name,Price\nK-1,Kettle,30\n")

    assert post_import(api, f"SKU,{header},Price\nK-1,{value},40\n").status_code == 200

    assert get_products("name", "price", "currency") == [("Kettle", 40, "USD")]
    assert value in Product.objects.get().attributes.values()


def test_an_english_reference_column_is_not_the_sku(api):
    assert post_import(api, "Name,Price,Reference\nKettle,40,A\nMug,8,A\n").status_code == 200
    assert get_products("sku") == [("",), ("",)]
