"""Trains with ParameterServerStrategy. Only the second import and rpc_layer are not TensorFlow's.

Give each task a TF_CONFIG that has "rpc_layer": "grpc+verbs". With none, this starts a cluster on
this host, whose gRPC servers listen on every interface:

python examples/tensorflow_ps.py
"""

import json
import os
import subprocess
import sys

import tensorflow as tf

import rdma_transport.tensorflow  # noqa: F401


def train(resolver):
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    with strategy.scope():
        weights = tf.Variable(tf.zeros([256, 256]))

    def replica_step():
        inputs = tf.random.normal([512, 256])
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(inputs @ weights - inputs))
        weights.assign_sub(10 * tape.gradient(loss, weights))
        return loss

    step = tf.function(lambda: strategy.run(replica_step))
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    for epoch in range(4):
        losses = [coordinator.schedule(step) for _ in range(10)]
        coordinator.join()
        print(f"epoch {epoch}: loss {losses[-1].fetch():.4f}")


def run_task():
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if resolver.task_type == "chief":
        train(resolver)
    else:
        tf.distribute.Server(
            resolver.cluster_spec(), resolver.task_type, resolver.task_id, resolver.rpc_layer
        ).join()


def run_cluster():
    cluster = {"ps": ["localhost:2222"], "worker": ["localhost:2223"], "chief": ["localhost:2224"]}
    tasks = []
    try:
        for job in cluster:
            task = {"type": job, "index": 0}
            config = json.dumps({"cluster": cluster, "task": task, "rpc_layer": "grpc+verbs"})
            environment = {**os.environ, "TF_CONFIG": config}
            tasks.append(subprocess.Popen([sys.executable, __file__], env=environment))
        sys.exit(tasks[-1].wait())
    finally:
        # TensorFlow's servers never stop by themselves.
        for process in tasks:
            process.kill()


if __name__ == "__main__":
    if "TF_CONFIG" in os.environ:
        run_task()
    else:
        run_cluster()
