"""Every billed token counts, and a cost is right or unknown."""

import attrs
import pytest

import evalkit as ek
from evalkit.models.prices import Tokens, look_up_cost
from helpers.episodes import run_direct_case
from helpers.protocols import ModelOutput
from helpers.servers import Server, complete_prompt

PATHS = {"openai": "", "openai-responses": "/responses", "anthropic": "/messages"}
# One dollar for each uncached input token.
PRICES = ek.Prices(input=1e6, output=2e6, cache_read=1e5, cache_write=3e6)
CHAT = {"prompt_tokens": 100, "completion_tokens": 10}
COUNTS = {"input_tokens": 100, "output_tokens": 10}
ONE_HOUR = {"cache_creation_input_tokens": 50, "cache_creation": {"ephemeral_1h_input_tokens": 20}}
SEARCHES = {"server_tool_use": {"web_search_requests": 2}}


def read_usage(api, usage, prices=PRICES, **fields):
    with Server(ModelOutput("Yes.").body(PATHS[api]) | {"usage": usage, **fields}) as server:
        return attrs.astuple(complete_prompt(server.model(api=api, prices=prices)).usage)


@pytest.mark.parametrize(("api", "usage"), [("openai", CHAT), ("openai-responses", COUNTS)])
def test_tokens_that_are_only_in_the_total_count(api, usage):
    with Server(
        ModelOutput("Yes.").body(PATHS[api]) | {"usage": usage | {"total_tokens": 5110}}
    ) as server:
        trial = run_direct_case(ek.model_target(server.model(api=api)), ek.at_most_tokens(200))
    assert (trial.status, trial.usage.total_tokens) == ("failed", 5110)


@pytest.mark.parametrize(
    ("types", "expected"),
    [
        (["message"], (100, 10, 120)),
        (["compaction", "message"], (200, 20, 240)),
        (["message", "advisor_message"], (200, 20, None)),
        (["message", "fallback_message"], (200, 20, None)),
        (["message", "novel"], (200, 20, None)),
    ],
)
def test_every_iteration_counts_once(types, expected):
    iterations = [{"type": kind, **COUNTS} for kind in types]
    assert read_usage("anthropic", COUNTS | {"iterations": iterations}) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"prompt_cache_hit_tokens": 80, "prompt_cache_miss_tokens": 20}, (100, 10, 48)),
        ({"cache_read_input_tokens": 80, "cache_creation_input_tokens": 10}, (100, 10, 68)),
        ({"prompt_tokens_details": {"cache_creation_tokens": 10}}, (100, 10, 140)),
        ({"cache_creation_input_tokens": 200}, (300, 10, 720)),
        ({"completion_tokens_details": {"reasoning_tokens": 40}}, (100, 50, 200)),
        ({"prompt_tokens_details": {"audio_tokens": 5}}, (100, 10, None)),
    ],
)
def test_the_usage_fields_of_other_servers_are_priced(fields, expected):
    assert read_usage("openai", CHAT | fields) == expected


@pytest.mark.parametrize(
    ("fields", "extra_prices", "expected"),
    [
        (ONE_HOUR, {"cache_write_1h": 5e6}, 310),
        (SEARCHES, {"web_search": 0.5}, 121),
        ({"service_tier": "priority"}, {"tier": "priority"}, 120),
        ({"speed": "fast"}, {"tier": "fast"}, 120),
    ],
)
def test_a_cost_is_unknown_until_its_price_is_given(fields, extra_prices, expected):
    assert read_usage("anthropic", COUNTS | fields)[2] is None
    prices = attrs.evolve(PRICES, **extra_prices)
    assert read_usage("anthropic", COUNTS | fields, prices)[2] == expected


@pytest.mark.parametrize(("api", "usage"), [("openai", CHAT), ("openai-responses", COUNTS)])
def test_prices_apply_only_to_their_own_tier(api, usage):
    for prices, expected in [
        (PRICES, [120, None]),
        (attrs.evolve(PRICES, tier="priority"), [None, 120]),
    ]:
        costs = [read_usage(api, usage, prices, service_tier=t)[2] for t in ("default", "priority")]
        assert costs == expected


def test_the_price_library_is_given_the_tier_and_the_cache_duration():
    pytest.importorskip("genai_prices")

    # These URLs are looked up in a table, and never contacted.
    def get_gpt_cost(tier):
        tokens = Tokens(1000, 0, rates={"service_tier": tier})
        return look_up_cost("https://api.openai.com/v1/responses", "gpt-5", tokens)

    def get_claude_cost(**counts):
        tokens = Tokens(1000, 0, **counts)
        return look_up_cost("https://api.anthropic.com/v1/messages", "claude-sonnet-4-5", tokens)

    assert get_gpt_cost("priority") == pytest.approx(2 * get_gpt_cost("default"))
    assert get_gpt_cost("novel") is None
    one_hour = get_claude_cost(cache_write=1000, cache_write_1h=1000)
    assert one_hour == pytest.approx(2 * get_claude_cost())
    assert get_claude_cost(web_searches=1) == pytest.approx(get_claude_cost() + 0.01)
