"""Fitting concurrently with PyTorch, and the latency of Ctrl-C during a long fit."""

import _thread
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from numpy.testing import assert_array_equal

from support.entry_points import FITS, TEST, TRAIN, make_sine_table, parametrize_over


@parametrize_over(FITS)
def test_fit_concurrently_with_pytorch(entry):
    expected, finished = entry.log_density(entry.model, TEST), threading.Event()

    def train_torch_layer():
        torch.set_num_threads(2)
        layer, batch = torch.nn.Linear(256, 256), torch.ones(256, 256)
        while not finished.is_set():
            layer(batch).square().mean().backward()
        return torch.get_num_threads()

    with ThreadPoolExecutor(1) as executor:
        training = executor.submit(train_torch_layer)
        try:
            model = entry.fit(TRAIN)
        finally:
            finished.set()
    torch.set_num_threads(1)
    assert training.result() == 2
    assert_array_equal(entry.log_density(model, TEST), expected)


@pytest.mark.parametrize("name", FITS)
@pytest.mark.usefixtures("ctrl_c")
def test_interrupt_latency(name, report_result, is_quick):
    entry, table, latencies = FITS[name], make_sine_table(200_000 if is_quick else 1_000_000, 2), []
    arguments = entry.make_arguments(table).values()

    def fit_until_interrupted(timer):
        timer.start()
        while True:
            if isinstance(entry.factory, type):
                entry.make_estimator().fit(*arguments)
            else:
                entry.factory(*arguments, **entry.options)

    for delay in (0.1, 1.0) if is_quick else (0.1, 0.4, 1.0, 3.0):
        start = time.perf_counter()
        with pytest.raises(KeyboardInterrupt):
            fit_until_interrupted(threading.Timer(delay, _thread.interrupt_main))
        latencies.append(time.perf_counter() - start - delay)
    report_result(f"{name}: maximum latency after Ctrl-C, s", max(latencies), ("at most", 1))
