"""A program that sends two tensors and ends without `close`: exiting.py CLUSTER LINK ENDING."""

import atexit
import code
import contextlib
import io
import json
import multiprocessing
import sys
import threading
import time

import numpy as np

# Before the import, which puts it last in atexit's own order.
atexit.register(lambda: ending == "atexit" and rt.send("late", np.arange(100_000)))

import rdma_transport as rt  # noqa: E402

cluster, link, ending = json.loads(sys.argv[1]), *sys.argv[2:]


def send():
    rt.init(cluster, rank=1, transport=link)
    rt.recv("link")
    rt.send("small", 7)
    rt.send("large", np.arange(100_000))
    print("sent", flush=True)


def fail():
    send()
    raise RuntimeError("the loss is NaN")


def give_up():
    send()
    sys.exit("RuntimeError: the loss is NaN")


def leave_things_in_flight():
    send()
    rt.irecv("never", 0, out=np.zeros(100_000)).add_done_callback(lambda _: time.sleep(0.01))
    rt.isend("borrowed", np.arange(100_000))
    threading.Thread(target=wait_for_good, daemon=True).start()
    sys.exit(0)


def wait_for_good():
    while True:
        try:
            rt.recv("never", 0)
        except rt.TransportError:
            time.sleep(0.001)


def send_from_a_thread():
    def after_the_main_thread():
        threading.main_thread().join()
        rt.send("late", np.arange(100_000))

    send()
    threading.Thread(target=after_the_main_thread).start()


def go_on_after_a_console_error():
    send_from_a_thread()
    with contextlib.redirect_stderr(io.StringIO()):
        code.InteractiveConsole().push("1 / 0")


def leave_a_generator():
    def batches():
        with rt.init():
            yield

    send()
    rt.send("late", np.arange(100_000))
    next(batches())


def in_a_child(target):
    child = multiprocessing.get_context("fork").Process(target=target)
    child.start()
    child.join()
    sys.exit(child.exitcode)


{
    "return": send_from_a_thread,
    "exit": leave_things_in_flight,
    "atexit": send,
    "status 256": lambda: (send_from_a_thread(), sys.exit(256)),
    "console": go_on_after_a_console_error,
    "generator": leave_a_generator,
    "raise": fail,
    "give up": give_up,
    "child returns": lambda: in_a_child(send_from_a_thread),
    "child raises": lambda: in_a_child(fail),
    "child gives up": lambda: in_a_child(give_up),
}[ending]()
