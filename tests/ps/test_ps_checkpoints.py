"""Saving, resuming, and what is done about damage."""

import json
import os
import shutil
import signal
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors import safe_open
from training import MIXED, assert_same_params, initial, result, results, train_alone

import rdma_transport as rt
from rdma_transport import ps
from rdma_transport.ps import _checkpoint_file
from support import SLOWNESS

# Written by release 0.1.0 with two servers, after one worker pushed a gradient of ones three times
# under Adam(lr=0.25). Every release must read these files as they are: never make them anew.
VERSION_1 = Path(__file__).with_name("checkpoint-version-1")


def version_1_params(steps):
    return {
        "layer/weight": np.arange(12, dtype=np.float32).reshape(3, 4) - 0.25 * steps,
        "layer/bias": (np.arange(4.0) - 0.25 * steps).astype(ml_dtypes.bfloat16),
        "half": (np.arange(2.0) - 0.25 * steps).astype(np.float16),
        "scale": np.array(2 - 0.25 * steps),
        "empty": np.zeros((0, 2), np.float32),
    }


def assert_close(got, expected):
    assert sorted(got) == sorted(expected)
    for name, value in expected.items():
        assert (got[name].dtype, got[name].shape) == (value.dtype, value.shape)
        assert_allclose(got[name].astype(float), value.astype(float), atol=1e-5)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "stored")


def test_a_checkpoint_of_version_1_is_read_and_resumed(job, stored):
    assert_close(ps.load_checkpoint(stored), version_1_params(3))
    assert_close(ps.load_checkpoint(str(stored / "step-000000003")), version_1_params(3))
    cluster = job(3, 1)
    serving = cluster.serve(ps.Adam(0.25), checkpoint_dir=stored)
    worker, params = cluster.join(version_1_params(100), 0)
    assert (worker.global_step, worker.local_step) == (3, 3)
    # Only with the right state and step is Adam's update of a steady gradient its learning rate.
    params = worker.step({name: np.ones_like(value) for name, value in params.items()})
    assert_close(params, version_1_params(4))
    worker.close()
    results(serving)


def test_the_files_are_as_documented_and_only_the_newest_are_kept(job, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 2}
    trained = job(2, 1).run(ps.SGD(0.1, momentum=0.9), initial(), 5, **options)
    assert sorted(os.listdir(tmp_path)) == ["notes.txt", "step-000000004", "step-000000005"]
    runs = {name: [] for name in trained}
    for index, path in enumerate(sorted((tmp_path / "step-000000005").iterdir())):
        assert path.name == f"part-0000{index}.safetensors"
        assert path.stat().st_mode == (tmp_path / "notes.txt").stat().st_mode
        with safe_open(path, "np") as file:
            metadata = file.metadata()
            description = json.loads(metadata["description"])
            assert (metadata["format"], metadata["version"]) == ("rdma_transport.ps", "2")
            assert int(metadata["description_crc32"]) == zlib.crc32(
                metadata["description"].encode()
            )
            assert [description[it] for it in ("step", "part", "parts")] == [5, index, 2]
            assert description["local_steps"] == {"worker:0": 5}
            assert description["model"]["weight"] == ["float32", [5, 3]]
            for name in description["ranges"]:
                runs[name].append(file.get_tensor(f"param/{name}"))
                key = f"state/momentum_buffer/{name}"
                assert zlib.crc32(file.get_tensor(key)) == description["crc32"][key]
    joined = {name: np.concatenate(runs[name]).reshape(it.shape) for name, it in trained.items()}
    assert_same_params(joined, trained)


@pytest.mark.slow
def test_a_job_resumes_with_more_servers_and_with_fewer(job, tmp_path, caplog):
    for servers, steps in [(2, 1), (3, 2), (1, 3)]:
        params = initial(MIXED, seed=steps - 1)
        trained = job(servers, 1).run(ps.Adam(0.01), params, steps, checkpoint_dir=tmp_path)
    assert_same_params(trained, train_alone(ps.Adam(0.01), initial(MIXED), [[0]] * 3))
    assert_same_params(ps.load_checkpoint(tmp_path), trained)
    resumed = [it for it in caplog.messages if "in place of the workers' initial values" in it]
    assert [it.split(" from ")[0] for it in resumed] == [
        f"ps:0 resumes at step {n}" for n in (1, 2)
    ]


def die_while_saving(parent, cluster, settings, name, options):
    save_file = _checkpoint_file.save_file

    def save_half(tensors, path, metadata):
        save_file(tensors, path, metadata)
        if json.loads(metadata["description"])["step"] == 4:
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    _checkpoint_file.save_file = save_half
    ps.Server(rt.Endpoint(cluster, name, **settings), ps.Adam(0.01), **options).serve()


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_server_killed_in_mid_checkpoint_costs_only_the_steps_since_the_last(
    job, remote, tmp_path, victim
):
    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 2}
    cluster = job(2, 2)
    doomed = remote(die_while_saving, cluster.cluster, cluster.settings, f"ps:{victim}", options)
    survivor = cluster.serve(ps.Adam(0.01), only=[1 - victim], **options)
    for member in (*cluster.train(initial(MIXED), 6), *survivor):
        with pytest.raises(rt.PeerLostError, match=f"ps:{victim}"):
            result(member)
    doomed.process.join(10 * SLOWNESS)
    assert doomed.process.exitcode == -signal.SIGKILL
    assert [name[:14] for name in sorted(os.listdir(tmp_path))] == [
        "draft-00000000",
        "step-000000002",
    ]

    resumed = job(3, 2).run(ps.Adam(0.01), initial(MIXED, seed=9), 6, **options)
    assert_same_params(resumed, job(2, 2).run(ps.Adam(0.01), initial(MIXED), 6))
    assert sorted(os.listdir(tmp_path)) == [f"step-00000000{step}" for step in (2, 4, 6)]


def replace(old, new):
    return lambda path: path.write_bytes(path.read_bytes().replace(old, new, 1))


def flip_the_last_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


DAMAGES = {
    "flipped": (flip_the_last_bit, "does not match its checksum"),
    "truncated": (lambda path: os.truncate(path, path.stat().st_size - 1), "is damaged"),
    "emptied": (lambda path: os.truncate(path, 0), "is damaged"),
    "missing": (os.unlink, "it is missing"),
    "description": (replace(b'step\\": 3', b'step\\": 4'), "description does not match"),
    "dtype": (replace(b'"F32"', b'"I32"'), "wrong dtype"),
    "newer": (replace(b'"version":"1"', b'"version":"3"'), "format version 3"),
    "swapped": (
        lambda path: shutil.copy(path.with_name("part-00000.safetensors"), path),
        "it holds part 0",
    ),
}


@pytest.mark.parametrize("kind", DAMAGES)
def test_a_damaged_file_is_refused_by_name_and_left_alone(job, stored, kind):
    path = stored / "step-000000003" / "part-00001.safetensors"
    damage, complaint = DAMAGES[kind]
    damage(path)
    before = contents(stored)
    for server in job(2, 1).serve(ps.Adam(), checkpoint_dir=stored):
        with pytest.raises(ps.CheckpointError, match=complaint) as failure:
            result(server)
        assert str(path) in str(failure.value)
    assert contents(stored) == before


@pytest.mark.slow
def test_no_flipped_bit_gives_other_parameters(stored):
    path = stored / "step-000000003" / "part-00000.safetensors"
    good, expected, refused = path.read_bytes(), ps.load_checkpoint(stored), 0
    for place in range(len(good)):
        path.write_bytes(good[:place] + bytes([good[place] ^ 1 << place % 8]) + good[place + 1 :])
        try:
            # Damage to the optimizer's state is of no concern to this reader.
            assert_same_params(ps.load_checkpoint(stored), expected)
        except ps.CheckpointError as error:
            assert str(path) in str(error)
            refused += 1
    assert refused > len(good) / 2


def test_parts_of_two_runs_are_not_mixed(job, tmp_path):
    for run in "ab":
        job(2, 1).run(ps.SGD(), initial(), 1, checkpoint_dir=tmp_path / run)
    part = Path("step-000000001", "part-00001.safetensors")
    shutil.copy(tmp_path / "a" / part, tmp_path / "b" / part)
    with pytest.raises(ps.CheckpointError, match="of another checkpoint"):
        ps.load_checkpoint(tmp_path / "b")


def test_another_optimizer_or_model_is_refused(job, stored):
    cluster = job(1, 1)
    with pytest.raises(ps.CheckpointError, match=r"exp_avg.*momentum_buffer"):
        results(cluster.serve(ps.SGD(momentum=0.9), checkpoint_dir=stored))
    serving = cluster.serve(ps.Adam(), checkpoint_dir=stored)
    with ps.Worker(cluster.worker(0)) as worker:
        complaint = r"'scale' is float64 \(2,\) in worker:0 but float64 \(\) in the checkpoint .*3"
        with pytest.raises(rt.TensorMismatchError, match=complaint):
            worker.init({**version_1_params(0), "scale": np.ones(2)})
    results(serving)


def test_a_folder_that_is_not_shared_or_not_a_folder_is_found_at_the_start(job, tmp_path):
    cluster = job(2, 1)
    apart = [cluster.serve(ps.SGD(), only=[it], checkpoint_dir=tmp_path / str(it)) for it in (0, 1)]
    for [server] in apart:
        with pytest.raises(ps.CheckpointError, match="must be shared"):
            result(server)
    (tmp_path / "file").touch()
    with pytest.raises(ps.CheckpointError, match="file cannot be used"):
        results(job(1, 1).serve(ps.SGD(), checkpoint_dir=tmp_path / "file"))
    with pytest.raises(ps.CheckpointError, match="holds no complete checkpoint"):
        ps.load_checkpoint(tmp_path)


def test_a_full_disk_does_not_stop_training_but_fails_the_last_checkpoint(
    job, tmp_path, monkeypatch, caplog
):
    def fail(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr(_checkpoint_file, "save_file", fail)
    cluster = job(2, 1)
    serving = cluster.serve(ps.SGD(0.1), checkpoint_dir=tmp_path, checkpoint_every=2)
    [trained] = results(cluster.train(initial(), 3))
    assert_same_params(trained, train_alone(ps.SGD(0.1), initial(), [[0]] * 3))
    assert "goes on without a checkpoint" in caplog.text
    for server in serving:
        with pytest.raises(ps.CheckpointError, match=r"part-00000.* No space left"):
            result(server)
    assert os.listdir(tmp_path) == []


def test_what_appears_under_a_checkpoints_name_is_never_overwritten(job, tmp_path):
    cluster = job(1, 1)
    serving = cluster.serve(ps.SGD(), checkpoint_dir=tmp_path)
    worker, params = cluster.join(initial(), 0)
    squatter = tmp_path / "step-000000001" / "part-00000.safetensors"
    squatter.parent.mkdir()
    squatter.write_text("damaged")
    worker.step(params)
    worker.close()
    with pytest.raises(ps.CheckpointError, match="step-000000001"):
        results(serving)
    assert squatter.read_text() == "damaged"
