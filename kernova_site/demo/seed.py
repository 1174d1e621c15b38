"""Seeds the demo tenant, without calling a model."""

import secrets
from datetime import timedelta
from decimal import Decimal

from django.contrib.auth.models import User
from django.db import transaction
from django.utils import timezone

from agents.models import Agent, Brand, Memory, Playbook, Product, Segment, Strategy
from tenants import audit
from tenants.accounts import create_admin, issue_key, revoke_key
from tenants.audit import Actor
from tenants.models import ApiKey, KeyScope, Tenant

ADMIN_NAME = "demo-admin"
_SLUG = "demo"
_KEY_NAME = "Demo key"
ACTOR = Actor.from_system("demo")

_PRODUCTS = [
    ("Trail Kettle", "Kitchen", "39.00", "A one-litre titanium kettle that nests with the Camp Mug."),
    ("Camp Mug", "Kitchen", "14.00", "A double-walled steel mug with folding handles."),
    ("Pocket Stove", "Kitchen", "54.00", "A 70 g gas stove that boils a litre in four minutes."),
    ("Ridge Tent", "Shelter", "329.00", "A two-person, three-season tent of 1.4 kg."),
    ("Storm Tarp", "Shelter", "89.00", "A three-metre square tarp with twelve tie-outs."),
    ("Down Quilt", "Sleep", "219.00", "A quilt of recycled down, comfortable to minus two degrees."),
    ("Foam Mat", "Sleep", "35.00", "A folding closed-cell mat."),
    ("Valley Pack", "Carry", "149.00", "A 45-litre roll-top pack with a removable frame."),
    ("Dry Sack", "Carry", "18.00", "A ten-litre waterproof sack."),
    ("Head Lamp", "Light", "44.00", "A rechargeable 400-lumen lamp with a red mode."),
]
_PLAYBOOKS = {
    "Changing a price": "Look the product up first. State the old price and the new one. Change one product at a time, "
    "and never change a description in the same step. If the new price is less than half of the old one, say so.",
    "Recommending gear": "Ask what season the trip is in, how many nights it lasts and how far the gear is carried. "
    "For a first trip, comfort matters more than weight. Name one product, give its price, and say what the cheaper "
    "alternative gives up. Do not recommend a tarp above the tree line, or a quilt below its comfort rating. When a "
    "customer already owns something that will do, say so and sell nothing.",
    "Returns": "Unused gear can come back within sixty days for a full refund. Used gear can come back within thirty "
    "days for store credit, if it is clean and dry. Gas canisters cannot be posted, so they are never returned. A "
    "refund goes to the card that paid, within five working days of the parcel's arrival. We pay the postage when the "
    "fault is ours, and the customer pays it otherwise.",
    "Repairs": "Offer a repair before a replacement. Seams, zips, poles, buckles and stove valves are repaired free "
    "for five years. Burns, tears and animal damage are repaired at cost, after a quote. Ask for a photograph of the "
    "damage and one of the label. A repair takes about two weeks, and three in June and July. Offer a loan tent to "
    "anyone whose trip falls within that time.",
    "Safety": "A stove is never used inside a tent or a vehicle: say so in every answer that mentions cooking in bad "
    "weather. A comfort rating assumes a mat and dry clothes. Batteries travel in hand luggage, and gas does not fly "
    "at all. Give no medical or rescue advice beyond calling the local emergency number.",
    "Shipping": "Orders placed before noon leave on the same working day. Standard delivery takes three to five days "
    "and is free from 75 dollars. Express delivery takes one day and costs 15 dollars. Never promise a date; give the "
    "range, and suggest express delivery when a trip is less than a week away.",
}


@transaction.atomic
def seed_tenant() -> Tenant:
    if tenant := Tenant.objects.filter(slug=_SLUG).first():
        return tenant
    tenant = Tenant(slug=_SLUG, name="Demo Outfitters")
    audit.save_instance(ACTOR, tenant)
    products = [
        Product(name=name, sku=f"DO-{number}", category=category, price=Decimal(price), description=description)
        for number, (name, category, price, description) in enumerate(_PRODUCTS, 101)
    ]
    for row in [*products, *_build_non_product_rows()]:
        row.tenant = tenant
        audit.save_instance(ACTOR, row)
    return tenant


def _build_non_product_rows() -> list[Agent | Brand | Memory | Playbook | Segment | Strategy]:
    return [
        Agent(
            name="analyst",
            role="analyst",
            description="Compares products and explains the trade-offs.",
            instructions="Compare products on weight, price and use. Recommend one, and say why.",
            tool_policy={"allow": ["*.get", "*.search"]},
        ),
        Brand(
            name="Demo Outfitters",
            description="Light camping gear that can be repaired.",
            voice="Plain, warm and exact.",
            writing_guidance="Give weights in grams and prices in US dollars. Never call a product the best.",
        ),
        Segment(name="First-time campers", description="Buy a whole kit at once, and ask about comfort."),
        *(Playbook(name=name, content=content) for name, content in _PLAYBOOKS.items()),
        Strategy(
            name="Spring range",
            content="Lead with kitchen sets, and keep every kitchen item under 60 dollars.",
            status="published",
            review_by=timezone.localdate() + timedelta(days=90),
        ),
        Memory(name="Kettle supplier", description="The Trail Kettle's supplier raised its price in the autumn."),
    ]


@transaction.atomic
def issue_credentials(tenant: Tenant) -> tuple[str, str]:
    """Return a new admin password and API key. Only hashes are stored, so every start must replace both."""
    user = User.objects.filter(username=ADMIN_NAME).first() or create_admin(ACTOR, ADMIN_NAME)[0]
    password = secrets.token_hex(12)
    user.set_password(password)
    audit.save_instance(ACTOR, user, ["password"])
    for key in ApiKey.objects.filter(tenant=tenant, name=_KEY_NAME, revoked_at=None):
        revoke_key(ACTOR, key)
    return password, issue_key(ACTOR, tenant=tenant, name=_KEY_NAME, scopes=KeyScope.values)[1]
