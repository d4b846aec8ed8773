"""One process's CUDA state: its contexts, current device, random generators and unfinished work."""

import os
import struct
import threading
import time

import torch

from tests.emulated_gpu.allocator import Allocator

current = None
"""The `Runtime` of this process, while the emulation is on."""


class Context:
    """What a process holds on one GPU."""

    def __init__(self, machine, gpu):
        self._machine = machine
        self._gpu = gpu
        self.outside_bytes = machine.context_bytes
        self.shown_as = os.getpid()
        self.allocator = Allocator(machine.total_bytes, self.free_bytes, self.tell_driver)
        self._holding = machine.hold(gpu, self.outside_bytes, self.shown_as)

    def free_bytes(self):
        return self._machine.free_bytes(self._gpu)

    def tell_driver(self):
        self._holding.set(self.outside_bytes + self.allocator.reserved, self.shown_as)


class Generator:
    """A GPU's random generator. Like Philox, it has a seed and an offset, and each operator advances that."""

    def __init__(self):
        self.seed()

    def seed(self):
        self.manual_seed(int.from_bytes(os.urandom(7), "little"))

    def manual_seed(self, seed):
        self._seed = seed % 2**64
        self._offset = 0
        return self

    def initial_seed(self):
        return self._seed

    def get_state(self):
        return torch.tensor(list(struct.pack("<QQ", self._seed, self._offset)), dtype=torch.uint8)

    def set_state(self, state):
        if hasattr(state.untyped_storage(), "residence") or state.dtype != torch.uint8:
            raise TypeError("RNG state must be a torch.ByteTensor")
        if len(state) != 16:
            raise RuntimeError("RNG state is wrong size")
        self._seed, self._offset = struct.unpack("<QQ", bytes(state.tolist()))

    def draw(self, work):
        """Call `work`, which draws from the CPU's generator, with this one's numbers in its place."""
        host_state = torch.default_generator.get_state()
        self._offset += 4
        torch.default_generator.manual_seed(hash((self._seed, self._offset)) % 2**32)
        try:
            return work()
        finally:
            torch.default_generator.set_state(host_state)


class _PerThread(threading.local):
    device = 0
    stream = None


class Runtime:
    def __init__(self, machine):
        self.machine = machine
        self.thread = _PerThread()
        self.contexts = {}
        self.generators = tuple(Generator() for _ in range(machine.gpus))
        self.streams = []
        self.started_in = None
        self.sync_debug_mode = 0
        self.capture = None
        """The graph that is being captured."""
        self.scale = 1
        """A tensor takes this many times its size, so that a small model can fill a large GPU."""
        self.synchronizations = 0
        """How often the host has waited for the device."""
        self.unfinished_copies = []
        """Functions that finish the non-blocking copies to the host."""
        self.host_clock = time.perf_counter
        self._waited_seconds = 0.0

    def device_count(self):
        return len(self.machine.visible_gpus())

    def start(self):
        self.started_in = self.started_in or os.getpid()
        return self.device_count()

    def is_in_bad_fork(self):
        return self.started_in not in (None, os.getpid())

    def allow_fork(self):
        """Undo the start that importing DeepSpeed causes, so that ranks can be forked after one import."""
        assert not self.contexts
        self.started_in = None
        torch.cuda._initialized = False
        torch.cuda._cached_device_count = None

    def set_device(self, index):
        """Returns the device that was current. A negative index changes nothing."""
        before = self.thread.device
        if index >= 0:
            self.thread.device = self._checked(index)
        return before

    def context(self, index=0):
        if index not in self.contexts:
            torch.cuda._lazy_init()
            self.contexts[index] = Context(self.machine, self.machine.visible_gpus()[self._checked(index)])
        return self.contexts[index]

    def now(self):
        return self.host_clock() + self._waited_seconds

    def wait_until(self, moment):
        """The host waits for the device. Work that a test has queued takes no real time."""
        self.refuse_in_capture()
        self.synchronizations += 1
        self._waited_seconds += max(0.0, moment - self.now())
        self.finish_copies()

    def synchronize(self):
        self.wait_until(max((stream.busy_until for stream in self.streams), default=0.0))

    def read_from_device(self):
        """The wait that is hidden in `item` or in a blocking copy."""
        if self.sync_debug_mode == 2:
            raise RuntimeError("called a synchronizing CUDA operation")
        self.synchronize()

    def finish_copies(self):
        while self.unfinished_copies:
            self.unfinished_copies.pop(0)()

    def refuse_in_capture(self):
        if self.capture and self.capture.forbids(threading.current_thread()):
            self.capture.is_invalid = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def _checked(self, index):
        if not 0 <= index < self.device_count():
            raise RuntimeError("CUDA error: invalid device ordinal")
        return index
