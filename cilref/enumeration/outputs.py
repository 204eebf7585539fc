"""A model's outputs on the masked copies of one input, in the fastest way that is exact for it.

The ways are tried in turn: shared activations, plain batches, and one image at a time.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from cilref.enumeration import checks, sharing
from cilref.enumeration.batches import output_alone, plain_outputs, shared_outputs, subsets_up_to
from cilref.enumeration.conversions import logits_of
from cilref.enumeration.notices import say_once


def all_outputs(
    model: Callable[..., Any],
    x: Tensor,
    baseline: Tensor,
    variables: Tensor,
    n: int,
    ours: bool = False,
    max_order: int | None = None,
    alone: Tensor | None = None,
) -> Tensor:
    """model(x_S) for every S, under `measurable` or `exact_mode`. -> [2**n, C].

    f(x_S) means the model on x_S alone. So unless the model is `ours`, it is batched only if it
    keeps the images of a batch apart, and the result must agree with passes of one image. `alone`
    is that pass for x, if the caller has made it. `variables` is on the CPU. The rows of more than
    `max_order` variables are NaN, except for that of x itself.
    """

    def f(batch: Tensor) -> Tensor:
        return logits_of(model(batch), len(batch))

    is_image = x.dim() == 3 and variables.shape == x.shape[1:]
    batched_ways = [shared_outputs, plain_outputs] if is_image else [plain_outputs]
    if ours:
        return batched_ways[0](f, x, baseline, variables, n, max_order)

    if alone is None:
        alone = output_alone(f, x)
    checks.refuse_unless_finite(alone)
    expected = {2**n - 1: alone}  # the passes of one image, by subset

    def tested(batch: Tensor) -> Tensor:
        """The first batch in which images might have mixed sets off the test for that."""
        logits = f(batch)
        is_untested = len(expected) == 1
        if is_untested and not sharing.kept_apart(logits):
            expected.update(checks.try_unlike_images(f, x, baseline, variables, n))
        return logits

    cause = "its outputs change with the size of the batch"
    for way in batched_ways:
        try:
            found = way(tested, x, baseline, variables, n, max_order)
        except checks.ImagesMix:
            cause = "the images of a batch affect each other"
            break
        except Exception as error:  # the last resort raises it again if it is not about the batch
            cause = f"a batch raises {type(error).__name__}"
            continue
        if checks.matches_single_passes(f, found, expected, x, baseline, variables):
            checks.refuse_unless_finite(found, subsets_up_to(n, max_order))
            return found

    checks.refuse_unless_repeated(f, x, alone)
    say_once(f"the result is exact, but the model runs one image at a time, which is slow: {cause}")
    found = plain_outputs(f, x, baseline, variables, n, max_order, batch=1)
    checks.refuse_unless_repeated(f, x, alone)
    checks.refuse_unless_finite(found, subsets_up_to(n, max_order))
    return found
