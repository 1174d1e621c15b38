"""Header synonyms for each field, in order of preference. Letter case, accents and punctuation are ignored.

A header that can mean two fields ("Artikel"), or one of several prices ("Netto", "Sale price"), is not listed.
"""

# One line for each group: English and shop exports; German; French; Spanish and Portuguese; Italian; Dutch; Polish and
# Czech; the Nordic languages.
HEADER_SYNONYMS = {
    "name": """
        title, product title, item name,
        produktname, artikelname, artikelbezeichnung, bezeichnung, titel,
        nom, nom du produit, désignation, libellé, titre,
        nombre, nombre del producto, título, nome, nome do produto,
        nome prodotto, titolo,
        naam, productnaam,
        nazwa, nazwa produktu, název,
        namn, produktnamn, navn, produktnavn, nimi
    """,
    "sku": """
        variant sku, item number, article number, product code, item code,
        artikelnummer, artikelnr, art.-nr., produktnummer,
        ugs, référence, réf., code article,
        referencia, código,
        codice articolo, codice,
        artikelcode,
        kod produktu, kód,
        varenummer, tuotenumero
    """,
    "description": """
        body (html),
        beschreibung, produktbeschreibung, artikelbeschreibung,
        descriptif,
        descripción, descrição,
        descrizione,
        beschrijving, omschrijving,
        opis, popis,
        beskrivning, beskrivelse, kuvaus
    """,
    "category": """
        categories,
        kategorie, kategorien, warengruppe,
        catégorie,
        categoría, categorías,
        categorieën,
        kategoria,
        kategori, kategorier
    """,
    "price": """
        regular price, variant price, selling price, retail price, list price,
        preis, regulärer preis, verkaufspreis, vk-preis, einzelpreis, listenpreis,
        prix, tarif régulier, prix de vente, prix unitaire, tarif,
        precio, precio normal, precio de venta, precio unitario, pvp, preço,
        prezzo, prezzo di listino, prezzo unitario,
        prijs, reguliere prijs, verkoopprijs,
        cena,
        pris, ordinarie pris, hinta
    """,
    "currency": """
        currency code,
        währung, waehrung,
        devise, monnaie,
        moneda, divisa, moeda,
        valuta,
        munteenheid,
        waluta, měna,
        valuutta
    """,
}

# These mean something else in another language: "nombre" is a count in French, and "Valuta" a value date in German.
# Each is a synonym only beside a header that begins with one of its language's words for the price.
REQUIRED_PRICE_WORDS = {
    "nombre": ("precio", "pvp"),
    **dict.fromkeys(("désignation", "référence", "réf."), ("prix", "tarif")),
    "valuta": ("prezzo", "prijs", "verkoopprijs", "pris"),
}
