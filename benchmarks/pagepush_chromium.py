"""How well pagepush's simulator ranks preload policies, against Chromium loading the same pages throttled."""

import argparse
import random
import statistics
from pathlib import Path

from playwright.sync_api import Browser
from scipy.stats import spearmanr

from pagepush.clients import Client
from pagepush.manifest import Manifest, read_manifest
from pagepush.policies import Policy, everything
from pagepush.simulator import load_ms
from pagepush_site import Site, chromium

PAGES = Path(__file__).parent.parent / "examples/pagepush/pages"
CLIENTS = [Client(bandwidth_kbps=12_000, latency_ms=80), Client(bandwidth_kbps=48_000, latency_ms=40)]


def candidates(page: Manifest, count: int) -> list[Policy]:
    """Random shares of the resources, from none to all."""
    numbers, preloads = random.Random(0), everything(page, "preload")
    return [[preload for preload in preloads if numbers.random() < step / (count - 1)] for step in range(count)]


def measure(browser: Browser, site: Site, client: Client, policy: Policy) -> float:
    with browser.new_context() as context:  # with an empty cache
        tab, rate = context.new_page(), client.bandwidth_kbps * 1000 / 8
        tools = context.new_cdp_session(tab)
        tools.send("Network.enable")
        throttle = {"offline": False, "latency": client.latency_ms, "downloadThroughput": rate, "uploadThroughput": -1}
        tools.send("Network.emulateNetworkConditions", throttle)
        return site.load(tab, policy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", nargs="+", default=["story", "shop", "app"])
    parser.add_argument("--policies", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, agreements = parser.parse_args(), []
    with chromium() as browser:
        for name in arguments.pages:
            page = read_manifest(PAGES / f"{name}.json")
            policies = candidates(page, arguments.policies)
            with Site(page) as site:
                for client in CLIENTS:
                    rounds = [[measure(browser, site, client, p) for p in policies] for _ in range(arguments.rounds)]
                    measured = [statistics.median(times) for times in zip(*rounds, strict=True)]
                    simulated = [load_ms(page, client, policy) for policy in policies]
                    agreements.append(spearmanr(measured, simulated).statistic)
                    print(
                        f"{name}, {client.bandwidth_kbps:,.0f} kbit/s, {client.latency_ms:.0f} ms: "
                        f"rank correlation {agreements[-1]:.2f}. No preloads to all: Chromium {measured[0]:.0f} to "
                        f"{measured[-1]:.0f} ms, simulated {simulated[0]:.0f} to {simulated[-1]:.0f} ms.",
                        flush=True,
                    )
    print(f"Median rank correlation: {statistics.median(agreements):.2f}")


if __name__ == "__main__":
    main()
