"""Threads overlap in any order, and a switch must end as it began."""

import torch

from rfkern.theory.switches import uncompiled


def test_compiling_resumes_only_when_the_last_of_two_overlapping_users_leaves():
    graphs = []
    double = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(graph) or graph)
    first, second = uncompiled(), uncompiled()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        double(torch.ones(2))
        assert not graphs
    double(torch.ones(2))
    assert len(graphs) == 1
