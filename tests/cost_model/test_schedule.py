"""The simulation against the instructions that DeepSpeed's own `TrainSchedule` gives."""

import random
from itertools import accumulate, product

import numpy as np
import pytest
from deepspeed.runtime.pipe.schedule import TrainSchedule

from dsbatch.batch import Sizes
from dsbatch.cost_model.costs import Correction, Costs
from dsbatch.cost_model.schedule import finish_seconds
from tests.cost_model.profiles import made_up

PEERS = {"SendActivation": 1, "RecvActivation": -1, "SendGrad": -1, "RecvGrad": 1}


def instructions(stage, stages, accumulation):
    names = (type(each).__name__ for step in TrainSchedule(accumulation, stages, stage) for each in step)
    return [name for name in names if name in PEERS or name.endswith("Pass")]


def played(forward, backward, send, accumulation):
    """Run the instructions one at a time. A send and its receive wait for each other."""
    stages = len(forward)
    queues, clock = [instructions(stage, stages, accumulation) for stage in range(stages)], [0.0] * stages
    while any(queues):
        for stage, queue in enumerate(queues):
            if queue and queue[0] not in PEERS:
                clock[stage] += (forward if queue.pop(0) == "ForwardPass" else backward)[stage]
            elif queue and queue[0].startswith("Send"):
                peer = stage + PEERS[queue[0]]
                if queues[peer][0] == queue[0].replace("Send", "Recv"):
                    clock[stage] = clock[peer] = max(clock[stage], clock[peer]) + send[min(stage, peer)]
                    del queue[0], queues[peer][0]
    return clock


@pytest.mark.parametrize("stages", [1, 2, 3, 4, 7])
def test_each_stage_ends_when_deepspeeds_instructions_do(stages):
    draw = random.Random(stages)
    for accumulation, _ in product([1, 2, 3, 5, 16, 300], range(3)):
        times = [[draw.random() * scale for _ in range(stages)] for scale in (1, 2, 0.3)]
        times[2].pop()
        ours = finish_seconds(*(np.array(row).reshape(-1, 1) for row in times), accumulation)[:, 0]
        tolerance = 1e-9 if accumulation <= 128 else 0.1
        assert ours == pytest.approx(played(*times, accumulation), rel=tolerance)


@pytest.mark.parametrize(("stages", "accumulation"), list(product([1, 2, 5], [1, 3, 8])))
def test_a_stage_holds_as_many_micro_batches_as_deepspeeds_instructions_make_it(stages, accumulation):
    profile = made_up()
    costs = Costs(profile, profile.settings, Sizes(2, accumulation, 1), Correction())
    for stage in range(stages):
        moves = {"ForwardPass": 1, "BackwardPass": -1}
        held = accumulate(moves.get(name, 0) for name in instructions(stage, stages, accumulation))
        assert costs.in_flight(stages)[stage] == max(held)
