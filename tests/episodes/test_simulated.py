import asyncio

import pytest

import evalkit as ek
from evalkit.core.scope import TrialTimer, trial_timer
from evalkit.episodes.driver import Driver
from evalkit.episodes.replay import replay_episode
from evalkit.fingerprints.digest import compute_fingerprint
from helpers.judges import ScriptedJudge
from helpers.servers import APIS, Server, create_error_reply


def create_episode(model, **options):
    return ek.simulated_user_episode(model, **{"goal": "Return {order} 7.", **options})


def run_simulation(model, agent=lambda turn: f"Heard {turn.text}", **options):
    async def answer(turn):
        return agent(turn)

    simulated_episode = create_episode(model, **options)
    driver = Driver(answer, lambda: 0.0, sender=simulated_episode.sender)
    asyncio.run(simulated_episode.execute(driver))
    return driver.ledger


def list_texts(ledger):
    return [entry.text for entry in ledger[::2]]


def test_the_user_sends_until_done_and_receives_only_what_a_user_would():
    def agent(turn):
        calls = [ek.ToolCall("look", result="hidden")]
        reply = ek.Reply("Which?", interim=["Wait."], tool_calls=calls, reasoning="hidden")
        return "" if turn.history else reply

    model = ScriptedJudge("Hi.", " Order 7.\n", "[DONE]")
    ledger = run_simulation(model, agent, persona="A hurried student.", sender="ana")
    assert (list_texts(ledger), ledger.failure, ledger[0].sender) == (
        ["Hi.", "Order 7."],
        None,
        "ana",
    )
    system, _opening, *rest = model.requests[-1].messages
    assert "A hurried student." in system.content
    assert "Return {order} 7." in system.content
    assert [(message.role, message.content) for message in rest] == [
        ("assistant", "Hi."),
        ("user", "Wait.\n\nWhich?"),
        ("assistant", "Order 7."),
        ("user", "(The agent said nothing.)"),
    ]


def test_the_turn_limit_ends_it_without_another_call():
    model = ScriptedJudge("More.")
    ledger = run_simulation(model, max_turns=3)
    assert (len(ledger.responses), len(model.requests), ledger.failure) == (3, 3, None)


@pytest.mark.parametrize(
    ("last", "delivered"),
    [
        ("Yes, do it. [DONE]", ["Yes, do it."]),
        ("[DONE] Yes, go ahead.", ["Yes, go ahead."]),
        ("Yes. **[DONE]**\nGo ahead. [DONE].", ["Yes. Go ahead."]),
        ("\U0001f44d [DONE]", ["\U0001f44d"]),
        ('<thinking id="1">[DONE]?</thinking>Yes. [DONE]', ["Yes."]),
        ("What is the </think> tag? [DONE]", ["What is the </think> tag?"]),
        ("**[DONE]**", []),
        ("[done]", []),
        ("DONE", []),
        ("<think>Not [DONE] yet?</think>[DONE]", []),
        ("My goal is met.</think>Thanks. [DONE]", ["Thanks."]),
    ],
)
def test_a_final_message_reaches_the_agent_but_the_marker_and_thinking_do_not(last, delivered):
    assert list_texts(run_simulation(ScriptedJudge("Hi.", last, "Too far."))) == ["Hi.", *delivered]


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        (["Hi.", OSError("Down.")], "Down."),
        (["Hi.", ""], "wrote nothing"),
        (["Hi.", "<think>I will ask"], "wrote nothing"),
        (["Hi.", ek.Reply("No.", refused=True)], "refused"),
        (["Hi.", ek.Reply("I wa", cut_off=True)], "token limit"),
        (["[DONE]"], "before it began"),
    ],
)
def test_the_simulators_failure_is_not_the_agents(steps, cause):
    failure = run_simulation(ScriptedJudge(*steps)).failure
    assert (failure.reason, failure.fatal) == ("episode_failed", False)
    assert "the simulated user" in failure.detail
    assert cause in failure.detail


def test_the_agents_failure_is_its_own():
    assert (
        run_simulation(ScriptedJudge("Hi."), lambda _turn: 1 / 0).failure.reason == "agent_failed"
    )


def test_the_simulators_time_is_not_the_agents_but_has_a_timeout():
    clock, readings = TrialTimer(), []

    async def hang_forever(_request):
        for _ in range(2):
            readings.append(clock.get_elapsed_seconds())
            await asyncio.sleep(0)
        await asyncio.Event().wait()

    token = trial_timer.set(clock)
    failure = run_simulation(hang_forever, timeout=0.05).failure
    trial_timer.reset(token)
    assert readings[0] == readings[1]
    assert failure.reason == "episode_failed"
    assert "no answer in 0.05 s" in failure.detail


@pytest.mark.parametrize("api", APIS)
def test_a_real_server_simulates_the_user_and_a_wrong_key_is_fatal(api):
    with Server("Hi.", create_error_reply(401)) as server:
        ledger = run_simulation(server.model(api=api))
    assert list_texts(ledger) == ["Hi."]
    assert (ledger.failure.reason, ledger.failure.fatal) == ("episode_failed", True)


def test_a_rehearsal_calls_no_model():
    model = ScriptedJudge("Hi.")
    simulated_episode, replies = create_episode(model, max_turns=2), [ek.Reply("a"), ek.Reply("b")]
    ledger = replay_episode(simulated_episode, replies)
    assert (ledger.responses, ledger.failure) == (tuple(replies), None)
    assert ledger[0].text == "Return {order} 7."
    assert replay_episode(simulated_episode, replies * 2).failure.reason == "response_count"
    assert len(replay_episode(simulated_episode, lambda turn: turn.text).responses) == 1
    assert model.requests == []


def test_the_fingerprint_covers_the_role_and_not_the_url():
    def compute_digest(name="m", base_url="http://127.0.0.1:1", **options):
        return compute_fingerprint(create_episode(ek.ChatModel(name, base_url=base_url), **options))

    assert compute_digest() == compute_digest(base_url="http://127.0.0.1:2", timeout=5)
    changes = [
        {},
        {"name": "n"},
        {"goal": "x"},
        {"persona": "x"},
        {"max_turns": 2},
        {"sender": "x"},
    ]
    assert len({compute_digest(**change) for change in changes}) == len(changes)


@pytest.mark.parametrize(
    "invalid_options",
    [{"goal": ""}, {"persona": ""}, {"max_turns": 0}, {"max_turns": 1001}, {"timeout": 0}],
)
def test_invalid_settings_are_rejected(invalid_options):
    with pytest.raises(ek.ConfigError, match=next(iter(invalid_options))):
        create_episode(ScriptedJudge("Hi."), **invalid_options)
