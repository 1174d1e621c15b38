"""LangChain's `create_agent` with LangGraph's PostgreSQL checkpointer, at its default durability."""

import os
import uuid

from job import MAX_ROUNDS, ConversationFactory, Job, Toolbox
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.postgres import PostgresSaver
from psycopg import Connection
from psycopg.rows import dict_row
from with_langchain import build_tools, make_agent


def build_driver(job: Job, toolbox: Toolbox) -> ConversationFactory:
    # The settings of `PostgresSaver.from_conn_string`.
    options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    checkpointer = PostgresSaver(Connection.connect(os.environ["DATABASE_URL"], **options))
    checkpointer.setup()
    agent = make_agent(job, build_tools(job, toolbox.build_function), checkpointer=checkpointer)

    def start_conversation():
        config = {"recursion_limit": 2 * MAX_ROUNDS, "configurable": {"thread_id": uuid.uuid4().hex}}
        return lambda message: agent.invoke({"messages": [HumanMessage(message)]}, config)["messages"][-1].text

    return start_conversation
