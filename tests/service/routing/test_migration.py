import pytest
from django.db import connection
from django.db.migrations.executor import MigrationExecutor

from agents.models import Agent
from routing.policies import load_policy, save_policy
from tests.service.factories import ACTOR, AgentFactory

INVALID_OVERRIDES = [None, "", "  ", 7, True, [], ["kimi-k3"], {}, {"model": None}, {"model": {"id": "x"}}, "x" * 201]


def migrate_to(*target):
    executor = MigrationExecutor(connection)
    executor.migrate([target] if target else executor.loader.graph.leaf_nodes())


@pytest.fixture(params=[None, "0001_initial"], ids=["without the table", "with the table"])
def roll_back(request, transactional_db):
    yield lambda: migrate_to("routing", request.param)
    migrate_to()


def get_agent_config(agent):
    return Agent.with_deleted.get(pk=agent.pk).config


def test_an_override_migrates_into_the_policy_and_a_rollback_restores_it(roll_back, tenant):
    roll_back()
    overrides = ["kimi-k3", {"provider": "anthropic", "model": "claude-opus-5"}, "long-gone", *INVALID_OVERRIDES]
    configs = [{"tone": "dry", "llm_override": override} for override in overrides] + [{}, ["llm_override"]]
    agents = [AgentFactory(tenant=tenant, config=config) for config in configs]
    migrate_to()
    selected = [(policy.loop.model, version) for policy, version in (load_policy(agent.pk) for agent in agents)]
    assert selected == [
        ("kimi-k3", 1),
        ("claude-opus-5", 1),
        ("long-gone", 1),
        *[(None, 0)] * (len(INVALID_OVERRIDES) + 2),
    ]
    assert [get_agent_config(agent) for agent in agents] == [{"tone": "dry"}] * 3 + configs[3:]
    roll_back()
    assert [get_agent_config(agent) for agent in agents] == configs


def test_rolling_back_restores_the_current_execution_choice(roll_back, tenant):
    roll_back()
    changed, cleared = AgentFactory.create_batch(2, tenant=tenant, config={"llm_override": {"model": "kimi-k3"}})
    migrate_to()
    new = AgentFactory(tenant=tenant)
    save_policy(ACTOR, changed, {"loop": {"model": "grok-4.6"}, "synthesis": {"model": "gpt-6-astra"}})
    save_policy(ACTOR, cleared, {"synthesis": {"model": "gpt-6-astra"}})
    save_policy(ACTOR, new, {"loop": {"model": "gpt-6-luna"}})
    roll_back()
    expected = [{"llm_override": {"model": "grok-4.6"}}, {}, {"llm_override": "gpt-6-luna"}]
    assert [get_agent_config(agent) for agent in (changed, cleared, new)] == expected
    migrate_to()
    assert [load_policy(agent.pk)[0].loop.model for agent in (changed, cleared, new)] == [
        "grok-4.6",
        None,
        "gpt-6-luna",
    ]


def test_an_override_written_after_the_migration_has_no_effect(tenant):
    agent = AgentFactory(tenant=tenant, config={"llm_override": "gpt-6-astra"})
    migrate_to()
    assert load_policy(agent.pk)[0].loop.model is None
