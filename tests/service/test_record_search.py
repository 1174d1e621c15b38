import numpy as np
import pytest
from django.db import transaction

from agents.models import Memory, Playbook, Product
from agents.records import search
from agents.records.search import search_records
from tests.service.factories import ProductFactory

COLOURS = ["red", "blue", "green"]


def search_product_names(tenant, query, limit=3, **options):
    return [product.name for product in search_records(Product, tenant.pk, query, limit, **options)]


def add_mugs(tenant, count):
    mugs = (Product(tenant=tenant, name=f"{COLOURS[n % 3]} mug {n}", sku=f"MUG-{n}") for n in range(count))
    return Product.objects.bulk_create(mugs)


@pytest.fixture
def indexed_sizes(monkeypatch):
    sizes, index_class = [], search.TermIndex

    def build_index(texts):
        term_index = index_class(texts)
        sizes.append(len(term_index.lengths))
        return term_index

    monkeypatch.setattr(search, "TermIndex", build_index)
    return sizes


class PetEmbedder:
    """Gives texts that contain "dog" or "puppy" one vector, and all other texts an orthogonal one."""

    def __init__(self):
        self.embedded_texts = []

    def embed(self, texts):
        self.embedded_texts += texts
        return np.array([[1, 0] if "dog" in text or "puppy" in text else [0, 1] for text in texts], np.float32)


def test_a_name_outranks_a_mention_and_words_match_in_any_form(tenant):
    ProductFactory(tenant=tenant, name="Laces", description="For running shoes")
    ProductFactory(tenant=tenant, name="Running shoes", description="With laces")
    ProductFactory(tenant=tenant, name="Kettle", attributes={"finish": ["émail", "copper"]})
    assert search_product_names(tenant, "shoe to run in") == ["Running shoes", "Laces"]
    assert search_product_names(tenant, "émail") == ["Kettle"]
    assert search_product_names(tenant, "zeppelin") == []


def test_an_exact_name_or_sku_comes_first_even_when_it_is_no_word(tenant):
    ProductFactory(tenant=tenant, name="The", sku="##")
    add_mugs(tenant, 20)
    assert search_product_names(tenant, "the")[0] == search_product_names(tenant, "##")[0] == "The"
    assert search_product_names(tenant, "mug-7")[0] == "blue mug 7"


@pytest.mark.parametrize("size", [10, 1_100])
def test_every_kind_of_write_is_visible_immediately(tenant, size):
    first, second, *_ = add_mugs(tenant, size)
    assert search_product_names(tenant, "teapots") == []

    first.name = "Clay teapot"
    first.save(update_fields=["name"])
    assert search_product_names(tenant, "teapots") == ["Clay teapot"]
    assert "Clay teapot" not in search_product_names(tenant, "red")
    assert search_product_names(tenant, "red teapots")[0] == "Clay teapot"

    Product.objects.bulk_create([Product(tenant=tenant, name="Iron teapot")])
    first.archived = True
    first.save()
    assert search_product_names(tenant, "teapots") == ["Iron teapot"]

    second.delete()
    assert "blue mug 1" not in search_product_names(tenant, "blue mugs 1")


def test_an_edit_of_a_large_collection_does_not_index_it_again(tenant, indexed_sizes):
    mugs = add_mugs(tenant, 2_000)
    search_product_names(tenant, "red")
    mugs[3].description = "A red one"
    mugs[3].save()
    assert search_product_names(tenant, "blue 1000")[0] == "blue mug 1000"
    assert search_product_names(tenant, "red 300")[0] == "red mug 300"
    add_mugs(tenant, 600)
    search_product_names(tenant, "red")
    assert indexed_sizes == [2_000, 1, 601]


def test_a_search_after_every_write_indexes_each_record_only_a_few_times(tenant, indexed_sizes):
    for number in range(100):
        ProductFactory(tenant=tenant, name=f"Lamp {number}")
        assert search_product_names(tenant, f"lamps {number}")[0] == f"Lamp {number}"
    assert sum(indexed_sizes) < 700
    assert max(map(len, search._indexes.values())) < 7


def test_a_record_that_returns_from_the_archive_is_found_again(tenant):
    mugs = add_mugs(tenant, 90)
    search_product_names(tenant, "red")
    for mug in mugs[:75:3]:
        mug.archived = True
        mug.save()
    assert search_product_names(tenant, "red") == ["red mug 75", "red mug 78", "red mug 81"]
    mugs[0].archived = False
    mugs[0].save()
    assert "red mug 0" in search_product_names(tenant, "red", limit=10)


def test_deleting_the_best_hits_returns_the_next_best(tenant):
    add_mugs(tenant, 90)
    Product.objects.filter(name__in=search_product_names(tenant, "red", limit=25)).delete()
    assert len(search_product_names(tenant, "red")) == 3


def test_a_rolled_back_write_does_not_hide_the_next(tenant):
    add_mugs(tenant, 3)
    with transaction.atomic():
        ProductFactory(tenant=tenant, name="Ghost lamp")
        assert search_product_names(tenant, "lamps") == ["Ghost lamp"]
        transaction.set_rollback(True)
    ProductFactory(tenant=tenant, name="Oak table")
    assert (search_product_names(tenant, "lamps"), search_product_names(tenant, "tables")) == ([], ["Oak table"])


def test_memories_use_semantic_search_and_playbooks_do_not(tenant):
    for model in (Memory, Playbook):
        model.objects.bulk_create([model(tenant=tenant, name=name) for name in ("Likes tea", "Has a puppy")])
    assert search_records(Memory, tenant.pk, "dog", 1, PetEmbedder())[0].name == "Has a puppy"
    assert search_records(Playbook, tenant.pk, "dog", 1, PetEmbedder()) == []


def test_only_matching_records_of_a_large_collection_are_embedded(tenant):
    add_mugs(tenant, 1_100)
    search_product_names(tenant, "red")
    ProductFactory(tenant=tenant, name="Bowl for a puppy")
    embedder = PetEmbedder()
    assert search_product_names(tenant, "dog bowl", embedder=embedder) == ["Bowl for a puppy"]
    assert not any("mug" in text for text in embedder.embedded_texts)
