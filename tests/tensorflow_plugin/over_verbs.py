"""A short job over the verbs link, for `make test-tensorflow-verbs`. It takes minutes.

A ps and a worker train in two processes, and must reach the weights that NumPy reaches.
"""

import multiprocessing
import os
import socket

import numpy as np
import tensorflow as tf

import rdma_transport.tensorflow as plugin

STEPS = 5
SIZE = 100_000


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def serve(spec):
    tf.distribute.Server(spec, "ps", 0, "grpc+verbs").join()


def train(spec):
    v1 = tf.compat.v1
    server = tf.distribute.Server(spec, "worker", 0, "grpc+verbs")
    goal = np.arange(SIZE, dtype=np.float32)
    with tf.Graph().as_default(), v1.device(v1.train.replica_device_setter(cluster=spec)):
        weights = v1.Variable(tf.zeros([SIZE]), use_resource=False)
        note = v1.Variable("from the ps", use_resource=False)
        step = weights.assign_sub((weights - goal) / 2).op
        with v1.Session(server.target) as session:
            session.run(v1.global_variables_initializer())
            for _ in range(STEPS):
                session.run(step)
            trained, text = session.run([weights, tf.strings.upper(note)])
    np.testing.assert_array_equal(trained, goal * (1 - 0.5**STEPS))
    assert text == b"FROM THE PS"


def main():
    os.environ["RDMA_TRANSPORT_TRANSPORT"] = "verbs"
    spec = {"ps": [free_address()], "worker": [free_address()]}
    ps = multiprocessing.get_context("fork").Process(target=serve, args=(spec,))
    ps.start()
    try:
        train(spec)
        stats = plugin.stats()
    finally:
        ps.kill()
    traffic = stats["peers"]["ps:0"]
    print(stats)
    assert (traffic["transport"], stats["tensors_by_grpc"]) == ("verbs", 0)
    assert min(traffic["bytes_sent"], traffic["bytes_received"]) >= STEPS * 4 * SIZE
    print("TensorFlow trained over verbs")


if __name__ == "__main__":
    main()
