"""Runs the cases on one database at one scale, and writes a line of JSON for each to a file."""

import json
import re
import traceback
from contextlib import ExitStack
from itertools import chain

from django.conf import settings

from benchmarks.features.inputs import get_sizes
from benchmarks.features.installation import Installation
from benchmarks.features.pages import generate_page_cases
from benchmarks.features.timing import measure_case
from benchmarks.features.work import generate_work_cases
from benchmarks.features.writes import generate_write_cases


def run_cases(scale, only, results_path):
    settings.ALLOWED_HOSTS = ["testserver"]
    is_selected = re.compile(only).search
    with ExitStack() as stack:
        site, results_file = Installation(stack, get_sizes(scale)), stack.enter_context(results_path.open("w"))
        other_cases = (
            case
            for generate_cases in (generate_work_cases, generate_write_cases)
            for case in generate_cases(site)
            if is_selected(case.name)
        )
        for case in chain(generate_page_cases(site, is_selected), other_cases):
            try:
                result = measure_case(case)
            except Exception as error:
                traceback.print_exc()
                result = {"group": case.group, "error": repr(error)}
            print(json.dumps({"name": case.name, **result}), file=results_file, flush=True)
