"""After an exception at any line of the plugin, the next call gives what it would have given."""

import copy
import sys
from contextlib import suppress

import pytest
import torch

import openattn_plugin as openattn
from tests.openattn.tiny import cache_of, generate, llama, tokens, with_cache

# The others only compute. Interrupting them is interrupting the line that called them.
STATEFUL = ("kv_cache/", "attention/", "integrations/", "cluster_index/layer.py", "cluster_index/base.py")


def trace(work, on_line):
    """Calls `on_line` with each line of the stateful modules that `work` runs."""

    def in_frame(frame, event, argument):
        if event == "line":
            on_line((frame.f_code, frame.f_lineno))
        return in_frame

    def on_call(frame, event, argument):
        name = frame.f_code.co_filename.replace("\\", "/").partition("openattn_plugin/")[2]
        return in_frame if name.startswith(STATEFUL) else None

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        work()
    finally:
        sys.settrace(before)


def interrupted_copies(cache, work):
    """Copies of the cache on which `work` was interrupted, at the first and the last run of each line."""
    work(copy.deepcopy(cache))  # A first call runs lines that later ones skip.
    lines, whole = [], copy.deepcopy(cache)
    trace(lambda: work(whole), lines.append)
    points = {*{line: n for n, line in enumerate(lines)}.values(), *map(lines.index, set(lines))}
    assert len(points) > 40
    for point in sorted(points):
        victim, counter = copy.deepcopy(cache), iter(range(len(lines) + 2))

        def interrupt(line, point=point, counter=counter):
            if next(counter) == point:
                raise KeyboardInterrupt

        with torch.no_grad(), suppress(KeyboardInterrupt):  # Python drops one in a generator that it closes.
            trace(lambda victim=victim: work(victim), interrupt)
        assert next(counter) > point
        yield lines[point], victim


@pytest.mark.parametrize("kind", ["question", "merged ending with beams"])
def test_an_answer(kind):
    model, document = llama(), tokens(100)
    first, last = (torch.cat([document, tokens(5)], dim=1) for _ in range(2))
    second, options = (
        (last, {}) if kind == "question" else (torch.cat([document[:, :-4], tokens(6)], 1), {"num_beams": 2})
    )
    with openattn.apply(model, budget=0.3, lloyd_rounds=1):
        cache = openattn.index(model, document)
        generate(model, first, 2, cache)
        expected = generate(model, last, 2, copy.deepcopy(cache))
        for line, victim in interrupted_copies(cache, lambda cache: generate(model, second, 2, cache, **options)):
            torch.testing.assert_close(generate(model, last, 2, victim), expected, rtol=0, atol=1e-4, msg=str(line))


@pytest.mark.parametrize("num_new", [1, 5])
def test_a_forward_call_can_be_made_again(num_new):
    model, text = llama(), tokens(102 + num_new)

    def read(cache):
        return model(text[:, 101:-1], **with_cache(model, cache)).logits

    def finish(cache):
        return torch.cat([read(cache), model(text[:, -1:], **with_cache(model, cache)).logits], dim=1)

    with openattn.apply(model, budget=0.3, lloyd_rounds=1):
        cache = cache_of(model, model(text[:, :100]))
        model(text[:, 100:101], **with_cache(model, cache))
        expected = finish(copy.deepcopy(cache))
        for line, victim in interrupted_copies(cache, read):
            torch.testing.assert_close(finish(victim), expected, rtol=0, atol=1e-4, msg=str(line))


def test_a_selection_happens_whole_or_not_at_all():
    model, text = llama(), tokens(102, 2)
    with openattn.apply(model, budget=0.3, lloyd_rounds=1):
        cache = cache_of(model, model(text[:, :100]))
        model(text[:, 100:101], **with_cache(model, cache))
        expected = model(text[:, 101:], **with_cache(model, copy.deepcopy(cache))).logits
        for line, victim in interrupted_copies(cache, lambda cache: cache.reorder_cache(torch.tensor([1, 0]))):
            order = [0, 1] if torch.equal(victim.token_ids, text[:, :101]) else [1, 0]
            found = model(text[order, 101:], **with_cache(model, victim)).logits
            torch.testing.assert_close(found, expected[order], rtol=0, atol=1e-4, msg=str(line))


def test_a_call_whose_logits_fail_leaves_no_token():
    model, text = llama(), tokens(301)
    with openattn.apply(model, budget=0.1):
        cache = cache_of(model, model(text[:, :300]))
        with model.lm_head.register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            model(text[:, 300:], **with_cache(model, cache))
    assert torch.equal(cache.token_ids, text[:, :300])
