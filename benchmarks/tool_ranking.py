"""How often the tools that a request needs are among the 24 that Kernova offers the model.

python -m benchmarks.tool_ranking --bfcl DIR --metatool DIR [--embeddings]
"""

import argparse
import csv
import json
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import bm25s
import numpy as np
from Stemmer import Stemmer

from runtime.search.embeddings import Embedder, Vectors
from runtime.tools.base import Tool
from runtime.tools.ranking import SELECTED_TOOL_COUNT, ToolIndex

MODEL = "Xenova/all-MiniLM-L6-v2"
METATOOL_SAMPLE_SIZE = 6_000

Ranker = Callable[[str], Iterable[Tool]]


@dataclass(frozen=True)
class DataSet:
    name: str
    tools: list[Tool]
    # Each request, with the names of the tools it needs.
    requests: list[tuple[str, set[str]]]

    def get_split(self, split_name: str) -> list[tuple[str, set[str]]]:
        shuffled = random.Random(0).sample(self.requests, len(self.requests))
        return shuffled[0::2] if split_name == "tuning" else shuffled[1::2]


def make_tool(name: str, description: str, parameters: dict[str, Any]) -> Tool:
    return Tool(name, description, parameters, run=lambda arguments, context: None)


def load_bfcl(directory: Path) -> DataSet:
    """Load BFCL. Every request chooses among the tools of all requests; the first tool with a name is kept."""
    cases, answers = (
        [json.loads(line) for line in (directory / name).read_text(encoding="utf-8").splitlines()]
        for name in ("BFCL_v4_live_multiple.json", "BFCL_v4_live_multiple.answers.json")
    )
    expected_names = {answer["id"]: {name for call in answer["ground_truth"] for name in call} for answer in answers}
    tools: dict[str, Tool] = {}
    for function in (function for case in cases for function in case["function"]):
        tools.setdefault(function["name"], make_tool(function["name"], function["description"], function["parameters"]))
    requests = [
        (
            " ".join(turn["content"] for turn in case["question"][0] if turn["role"] == "user"),
            expected_names[case["id"]],
        )
        for case in cases
    ]
    return DataSet("BFCL", list(tools.values()), requests)


def load_metatool(directory: Path) -> DataSet:
    descriptions = json.loads((directory / "plugin_des.json").read_text(encoding="utf-8"))
    expected_names = defaultdict(set)
    with (directory / "all_clean_data.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            expected_names[row["Query"]].add(row["Tool"])
    tools = [make_tool(name, description, {}) for name, description in descriptions.items()]
    return DataSet("MetaTool", tools, random.Random(0).sample(list(expected_names.items()), METATOOL_SAMPLE_SIZE))


class MiniLM:
    """all-MiniLM-L6-v2 on one CPU thread."""

    def __init__(self) -> None:
        from huggingface_hub import hf_hub_download
        from onnxruntime import InferenceSession, SessionOptions
        from tokenizers import Tokenizer

        options = SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        self._model = InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"), options)
        self._tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(256)
        self.vectors: dict[str, Vectors] = {}

    def embed(self, texts: Sequence[str]) -> Vectors:
        for text in set(texts) - self.vectors.keys():
            ids = np.array([self._tokenizer.encode(text).ids])
            inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
            mean = self._model.run(None, inputs)[0][0].mean(axis=0)
            self.vectors[text] = mean / np.linalg.norm(mean)
        return np.array([self.vectors[text] for text in texts])


def build_baseline_ranker(tools: list[Tool], embedder: Embedder | None) -> Ranker:
    """Build a bm25s ranker with split names, parameter text, stop words and stemming.

    With an `embedder`, the standardised cosine similarity is added to the score.
    """
    stemmer = Stemmer("english")

    def split_name(name: str) -> str:
        return re.sub(r"[_.-]|(?<=[a-z0-9])(?=[A-Z])", " ", name)

    def build_document(tool: Tool) -> str:
        properties = tool.parameters.get("properties", {}).items()
        parameters = (f"{split_name(name)} {schema.get('description', '')}" for name, schema in properties)
        return " ".join([split_name(tool.name), tool.description, *parameters])

    def tokenize(texts: list[str]) -> Any:
        return bm25s.tokenize(texts, stopwords="en", stemmer=stemmer, return_ids=False, show_progress=False)

    index = bm25s.BM25()
    index.index(tokenize([build_document(tool) for tool in tools]), show_progress=False)
    vectors = embedder.embed([f"{split_name(tool.name)} {tool.description}" for tool in tools]) if embedder else None

    def rank_tools(query: str) -> list[Tool]:
        scores = index.get_scores(tokenize([query])[0] or [""])
        if embedder and vectors is not None:
            signals = (scores, vectors @ embedder.embed([query])[0])
            scores = sum((signal - signal.mean()) / (signal.std() or 1) for signal in signals)
        return [tools[tool_index] for tool_index in np.argsort(-scores, kind="stable")[:SELECTED_TOOL_COUNT]]

    return rank_tools


def build_kernova_ranker(tools: list[Tool], embedder: Embedder | None) -> Ranker:
    """Build Kernova's ranker. Tools that are added because the request names them do not count."""
    index = ToolIndex(tools)
    return lambda query: index.select_for_goal(query, embedder=embedder)[:SELECTED_TOOL_COUNT]


def compute_recall(rank: Ranker, requests: list[tuple[str, set[str]]]) -> float:
    return fmean(
        len(expected_names & {tool.name for tool in rank(query)}) / len(expected_names)
        for query, expected_names in requests
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bfcl", type=Path, required=True, help="directory with BFCL_v4_live_multiple*.json")
    parser.add_argument(
        "--metatool", type=Path, required=True, help="directory with all_clean_data.csv, plugin_des.json"
    )
    parser.add_argument("--embeddings", action="store_true", help="needs onnxruntime, tokenizers<1,  huggingface_hub")
    parser.add_argument("--half", choices=["tuning", "held-out"], default="held-out")
    arguments = parser.parse_args()
    embedders: dict[str, Embedder | None] = {"lexical": None}
    if arguments.embeddings:
        embedders["with all-MiniLM-L6-v2"] = MiniLM()
    for data in (load_bfcl(arguments.bfcl), load_metatool(arguments.metatool)):
        requests = data.get_split(arguments.half)
        print(f"{data.name}: {len(data.tools)} tools, {len(requests)} requests ({arguments.half} half)")
        for mode, embedder in embedders.items():
            kernova_recall, baseline_recall = (
                compute_recall(build_ranker(data.tools, embedder), requests)
                for build_ranker in (build_kernova_ranker, build_baseline_ranker)
            )
            print(f"  {mode:22} Kernova {kernova_recall:.3f}   tuned BM25 {baseline_recall:.3f}")


if __name__ == "__main__":
    main()
