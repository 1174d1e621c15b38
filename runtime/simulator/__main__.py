"""Runs the simulator in a process of its own, until it is interrupted."""

import argparse
import contextlib
import pkgutil
import threading

import orjson

from runtime.simulator import Simulator


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m runtime.simulator", description=__doc__)
    parser.add_argument("--port", type=int, default=0, help="default: any free port")
    parser.add_argument("--latency", type=float, default=0, metavar="SECONDS", help="added to every reply")
    parser.add_argument("--chunk-delay", type=float, default=0, metavar="SECONDS", help="after each streamed chunk")
    parser.add_argument("--responder", metavar="MODULE:FUNCTION", help="turns a conversation into a step")
    options = parser.parse_args()
    try:
        responder = pkgutil.resolve_name(options.responder) if options.responder else None
        simulator = Simulator(
            responder, options.port, latency=options.latency, chunk_delay=options.chunk_delay, keep_bodies=False
        ).start()
    except (ImportError, AttributeError, ValueError, OverflowError, OSError) as error:
        parser.error(str(error))
    with simulator, contextlib.suppress(KeyboardInterrupt):
        print(orjson.dumps({"url": simulator.url, "environ": simulator.environ()}).decode(), flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    main()
