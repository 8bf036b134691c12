# The transfer methods.

cdef Py_ssize_t BRIEF_SEND = 8 << 10


cdef class Scope:
    """A view of an endpoint's links, with keys, steps and aborts of its own."""

    cdef Engine engine
    cdef str label
    cdef rt_bytes encoded_label

    def __init__(self, Engine engine not None, label):
        if self.engine is not None:
            raise TypeError("a scope cannot be initialised twice")
        self.label = str(label)
        self.encoded_label = utf8_of(self.label, "a scope's name")
        if self.encoded_label.length > RT_MAX_SCOPE:
            raise ConfigError(
                f"a scope's name has {self.encoded_label.length} bytes; "
                f"the limit is {RT_MAX_SCOPE}")
        self.engine = engine

    def send(self, key, tensor, dst=None, *, step=None, timeout=None):
        """Sends a tensor, and returns when it may be changed again.

        That is not yet delivery: what nobody has asked for is buffered, and the call waits
        for the receiver only past `max_buffered_bytes`.
        """
        cdef double seconds = self.live_engine().timeout_of(timeout)
        if type(tensor) is np_ndarray and self.send_at_once(key, tensor, dst, step):
            return
        finish(self.start_send(key, tensor, dst, step), seconds).hand_over()

    recv = _delivery.recv

    def _recv(self, key, src, step, out, framework, device, timeout):
        cdef double seconds = self.live_engine().timeout_of(timeout)
        return finish(self.start_receive(key, src, step, out, framework, device), seconds)

    def isend(self, key, tensor, dst=None, *, step=None):
        """Starts a send that borrows the tensor until it ends."""
        return self.start_send(key, tensor, dst, step)

    def irecv(self, key, src=None, *, step=None, out=None, framework="numpy", device=None):
        """Starts a receive."""
        cdef Transfer transfer = self.start_receive(key, src, step, out, framework, device)
        transfer.written = torch_parts(out, transfer.leaves)
        return transfer

    def publish(self, key, value, *, step=None, copy=False):
        """Lets any number of readers fetch a value, and returns at once.

        It lends the tensors until the publication's `close` returns, unless it is to `copy` them.
        With no `step`, it takes the one after the key's last.
        """
        return start_publication(self, key, value, step, copy)

    def fetch(self, key, src, *, newer_than=None, out=None, framework="numpy", device=None,
              timeout=None):
        """Waits for a version that all of `src` have published, and returns it or fills `out`."""
        cdef double seconds = self.live_engine().timeout_of(timeout)
        return finish_fetch(start_fetch(self, key, src, newer_than, out, framework, device), seconds)

    def ifetch(self, key, src, *, newer_than=None, out=None, framework="numpy", device=None):
        """Starts a fetch. Once it has succeeded, its `step` is the version that it got."""
        return start_fetch(self, key, src, newer_than, out, framework, device)

    def abort(self, step, reason=""):
        """Fails every pending and later transfer of this step, on every member."""
        cdef Engine engine = self.live_engine()
        if step is None:
            raise ConfigError("only a numbered step can be aborted")
        cdef uint64_t number = _arguments.check_step(step)
        cdef bytes encoded = _arguments.shorten(str(reason), RT_MAX_REASON)
        cdef rt_bytes text = rt_bytes(encoded, len(encoded))
        cdef rt_status status
        with nogil:
            status = rt_abort(engine.handle, self.encoded_label, number, text)
        if status == RT_NO_MEMORY:
            raise OutOfMemoryError(f"no memory to abort step {number}", step=number)
        if status != RT_OK:
            raise TransferCancelledError(
                f"step {number} cannot be aborted: {engine.diagnosis.closure()}", step=number)
        engine.note_abort()

    cdef Engine live_engine(self):
        if self.engine is None:
            raise TypeError("the endpoint was never initialised")
        return self.engine

    cdef inline int fill_key(self, text, step, rt_key *name) except -1:
        """`name` borrows from `text`."""
        name.scope = self.encoded_label
        name.text = utf8_of(text, "a key")
        if not 0 < name.text.length <= RT_MAX_KEY:
            raise ConfigError(
                f"a key must have 1 to {RT_MAX_KEY} bytes, and {text[:40]!r} has "
                f"{name.text.length}")
        name.has_step = step is not None
        if name.has_step and not (type(step) is int and 0 <= step <= 0x7FFFFFFF):
            step = _arguments.check_step(step)
        name.step = step if name.has_step else 0
        return 0

    cdef int address(self, bint sending, text, peer, guest, step, rt_key *name) except -2:
        """Fills in `name`, and returns the peer's rank."""
        self.fill_key(text, step, name)
        if guest is not None:
            return guest.rank
        if peer is not None:
            return self.engine.rank_of(peer)
        if not sending:
            return RT_ANY_PEER
        if self.engine.size <= 2:
            return self.engine.size - 1 - self.engine.rank
        raise ConfigError(
            f"send of {text!r:.200} needs a dst: there are {self.engine.size - 1} other members",
            key=text, step=step)

    cdef Transfer prepare(self, bint sending, key, peer, step, rt_key *name, int *rank):
        cdef Transfer transfer = Transfer.__new__(Transfer)
        transfer.engine = self.live_engine()
        transfer.scope = self
        transfer.sending = sending
        transfer.outcome = pending_result
        transfer.key = transfer.text = key
        if type(key) is not str:
            transfer.text, peer, step = _arguments.unpack_key(
                key, sending, peer, step, self.engine.members)
        transfer.guest = self.engine.guest_of(peer, sending)
        rank[0] = self.address(sending, transfer.text, peer, transfer.guest, step, name)
        if name.has_step:
            transfer.given_step = step if type(step) is int else name.step
        return transfer

    cdef int send_at_once(self, key, tensor, dst, step) except -1:
        cdef rt_key name
        cdef rt_part only
        cdef rt_tensor source = tensor_of(RT_ARRAY, 1, &only)
        cdef void *gil
        if type(key) is not str:
            return False
        guest = self.engine.guest_of(dst, True)
        cdef int peer = self.address(True, key, dst, guest, step, &name)
        fill_part(&only, tensor, False)
        keep_gil(&gil)
        cdef bint sent = rt_send_at_once(self.engine.handle, peer, &name, &source)
        retake_gil(&gil)
        return sent

    cdef Transfer start_send(self, key, tensor, dst, step):
        cdef rt_key name
        cdef int peer
        cdef rt_tensor source
        cdef rt_part only
        cdef rt_status status
        cdef rt_error error
        cdef Transfer transfer = self.prepare(True, key, dst, step, &name, &peer)
        # Such a send has usually ended when the call returns, and then needs no hold.
        cdef bint brief = (type(tensor) is np_ndarray and not cnp.PyArray_BASE(tensor)
                           and cnp.PyArray_NBYTES(tensor) <= BRIEF_SEND)
        if brief:
            source = tensor_of(RT_ARRAY, 1, &only)
            transfer.borrowed = fill_part(&only, tensor, False)
        else:
            transfer.borrowed = fill_tensor(&source, &only, tensor, False)
        cdef cnp.ndarray streams = streams_of(&source, transfer.borrowed)
        cdef const uintptr_t *entries = entries_of(streams)
        cdef void *gil
        keep_gil(&gil)
        transfer.handle = rt_gpu_send(
            self.engine.handle, peer, &name, &source, entries, &status, &error)
        retake_gil(&gil)
        if not transfer.handle:
            raise transfer.refusal(peer, status, &error)
        if brief and transfer.status() == RT_PENDING:
            transfer.borrowed = hold_array(tensor)
        return transfer

    cdef Transfer start_receive(self, key, src, step, out, framework, device):
        cdef rt_key name
        cdef int peer
        cdef rt_tensor storage
        cdef rt_tensor *target = NULL
        cdef rt_part only
        cdef rt_status status
        cdef rt_error error
        cdef Transfer transfer = self.prepare(False, key, src, step, &name, &peer)
        cdef uint64_t allowed = transfer.choose_framework(framework, device)
        if out is not None:
            target = &storage
            transfer.out = out
            transfer.borrowed = fill_tensor(target, &only, out, True)
            if storage.form == RT_TREE:
                transfer.leaves = [tensor for _, tensor in transfer.borrowed[1]]
        cdef cnp.ndarray streams = streams_of(target, transfer.borrowed)
        cdef const uintptr_t *entries = entries_of(streams)
        cdef void *gil
        keep_gil(&gil)
        if entries:
            transfer.handle = rt_gpu_receive(
                self.engine.handle, peer, &name, target, entries, &status, &error)
        else:
            transfer.handle = rt_receive(
                self.engine.handle, peer, &name, target, allowed, &status, &error)
        retake_gil(&gil)
        if not transfer.handle:
            raise transfer.refusal(peer, status, &error)
        return transfer
